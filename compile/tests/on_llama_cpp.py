"""Runs in llama.cpp's own environment: on_llama_cpp.py FILE JOB, where the job is JSON."""

import json
import sys

import llama_cpp
import numpy as np

path, job = sys.argv[1], json.loads(sys.argv[2])
if kind := job.get("quantize"):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(path.encode(), job["to"].encode(), settings)
    path = job["to"]
model = llama_cpp.Llama(path, n_ctx=job.get("context", 0), logits_all=True, type_k=0, type_v=0)
model.eval(job["tokens"])
np.save(f"{path}.npy", model.scores[: len(job["tokens"])])
print(json.dumps([model.tokenize(text.encode(), special=True) for text in job.get("texts", ())]))

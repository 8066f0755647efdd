"""MiniLM for OpenCL, with dynamic batch and sequence length -> minilm_opencl.so.

The wheel has no OpenCL runtime, so the cases hold onnxruntime's results.
"""

import onnxruntime
from huggingface_hub import hf_hub_download

import packrt_compile

from common import OUT, record
from export_minilm import REPO, TEXTS, encode, fetch_vocabulary, run_reference


def main() -> None:
    model = hf_hub_download(REPO, "onnx/model.onnx")
    packrt_compile.compile(model, OUT / "minilm_opencl.so", target="opencl", check=False)
    vocab, reference = fetch_vocabulary(), onnxruntime.InferenceSession(model)
    for case, texts in TEXTS.items():
        inputs = encode(vocab, texts)
        record("minilm_opencl", case, "main", inputs, [run_reference(reference, inputs)])


if __name__ == "__main__":
    main()

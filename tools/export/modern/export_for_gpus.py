"""The models of `tests/gpu`, for each kind of GPU that the wheel can compile for.

resnet18/   FLAVOUR.so, their weights, an image, and ONNX Runtime's logits for it. The weights are
            rounded to float16 first, so that their file is half the size.
llama/      FLAVOUR/, a tiny Llama with random weights, and what Transformers replies to prompt.txt.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.numpy import load_file, save_file

import packrt_compile

import export_llm
import export_resnet18
from common import OUT, strip

PROMPT = "the cat and the dog sat in the rain"
TOKENS = 24


def target_of(flavour: str) -> str:
    kind, _, chip = flavour.partition("-")
    amd = {"kind": kind, "mcpu": chip, "mtriple": "amdgcn-amd-amdhsa-hcc"}
    return json.dumps(amd) if chip else kind


def resnet18(out: Path, flavours: list[str], scratch: Path) -> None:
    model = export_resnet18.to_onnx(export_resnet18.fetch_weights())
    for constant in model.graph.initializer:
        rounded = onnx.numpy_helper.to_array(constant).astype("f2").astype("f4")
        constant.CopyFrom(onnx.numpy_helper.from_array(rounded, constant.name))
    onnx.save(model, source := scratch / "resnet18.onnx")
    image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), "float32")
    np.save(out / "image.npy", image)
    (logits,) = onnxruntime.InferenceSession(source).run(None, {"image": image})
    np.save(out / "logits.npy", logits)
    for flavour in flavours:
        library = out / f"{flavour}.so"
        report = packrt_compile.compile(
            source, library, target=target_of(flavour), weights_apart=True, check=False
        )
        strip(library)
        packed = Path(report.weights or "").rename(scratch / "packed.safetensors")
    narrowed = {name: weight.astype("f2") for name, weight in load_file(packed).items()}
    save_file(narrowed, out / "weights.safetensors")


def llama(out: Path, flavours: list[str], scratch: Path) -> None:
    tokenizer = export_llm.make_tokenizer()
    model = export_llm.make_model(len(tokenizer), 128)
    for token in range(len(tokenizer)):
        # A reply of visible characters shows every token that differs.
        if not ((text := tokenizer.decode([token])).isascii() and text.isalnum()):
            model.lm_head.weight.data[token] = 0
    model.save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)
    prompt = tokenizer(PROMPT)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS)[0, len(prompt) :]
    (out / "prompt.txt").write_text(PROMPT)
    (out / "reply.txt").write_text(tokenizer.decode(reply, skip_special_tokens=True))
    for flavour in flavours:
        packrt_compile.compile(scratch, out / flavour, target=target_of(flavour), check=False)
        strip(out / flavour / "model.so")


def main() -> None:
    for export in (resnet18, llama):
        (out := OUT / export.__name__).mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=OUT) as scratch:
            export(out, sys.argv[1:], Path(scratch))


if __name__ == "__main__":
    main()

"""all-MiniLM-L6-v2 from ONNX with dynamic batch and sequence length -> minilm.so.

The model's tokenizer.json is left beside it.
"""

import json
import re
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import packrt_compile

from common import OUT, cpu_target, load_vm, run_vm

REPO = "Xenova/all-MiniLM-L6-v2"
TEXTS = {
    "one": ["A tensor library written in Rust."],
    "three": ["The cat sleeps on the sofa.", "A kitten rests on a couch all day.", "Tax law."],
    "long": ["Tools turn models into loops, and libraries hand those loops memory. " * 9],
}


def encode(vocab: dict[str, int], texts: list[str]) -> list[np.ndarray]:
    """Ids, attention mask and segment ids. Whole words only, which suits these texts."""
    words = [["[CLS]", *re.findall(r"\w+|\S", text.lower()), "[SEP]"] for text in texts]
    ids = np.zeros((len(words), max(map(len, words))), "int64")
    for row, sentence in zip(ids, words, strict=True):
        row[: len(sentence)] = [vocab[word] for word in sentence]
    return [ids, (ids != 0).astype("int64"), np.zeros_like(ids)]


def fetch_vocabulary() -> dict[str, int]:
    """Also leaves tokenizer.json in the output folder."""
    tokenizer = Path(hf_hub_download(REPO, "tokenizer.json")).read_text(encoding="utf-8")
    (OUT / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    return json.loads(tokenizer)["model"]["vocab"]


def run_reference(session: onnxruntime.InferenceSession, inputs: list[np.ndarray]) -> np.ndarray:
    names = [i.name for i in session.get_inputs()]
    [hidden] = session.run(None, dict(zip(names, inputs, strict=True)))
    return hidden


def main() -> None:
    model = hf_hub_download(REPO, "onnx/model.onnx")
    start = time.perf_counter()
    packrt_compile.compile(model, OUT / "minilm.so", target=cpu_target(), check=False)
    print(f"compiled in {time.perf_counter() - start:.1f} s")

    vocab = fetch_vocabulary()
    vm, reference = load_vm("minilm"), onnxruntime.InferenceSession(model)
    for case, texts in TEXTS.items():
        inputs = encode(vocab, texts)
        start = time.perf_counter()
        [hidden] = run_vm(vm, "minilm", case, "main", *inputs)
        elapsed = time.perf_counter() - start
        want = run_reference(reference, inputs)
        np.testing.assert_allclose(hidden, want, atol=1e-4)
        print(f"{case} {hidden.shape}: {elapsed:.3f} s, off by {abs(hidden - want).max():.1e}")


if __name__ == "__main__":
    main()

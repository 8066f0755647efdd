"""Measures a Llama of a billion random weights on packrt and llama.cpp, and writes large.json.

Usage: language_large.py WORK LLAMA_CPP_PREFIX PACKRT
"""

import json
import os

import torch
import transformers

import packrt_compile

import language_peer as peer
from language_peer import CASES, KINDS, LLAMA, WORK


def write_files() -> None:
    """It has the sizes of Llama 3.2 1B, but SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(peer.MODEL)
    config = transformers.AutoConfig.from_pretrained(
        peer.MODEL,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    peer.write_gguf(model, tokenizer, WORK / "large.gguf", "F16")
    for ours, theirs in KINDS.items():
        peer.run(LLAMA, "quantize", WORK / "large.gguf", WORK / f"large-{ours}.gguf", theirs)
    (WORK / "large.gguf").unlink()


def prepare() -> None:
    peer.build_peer()
    # The files depend on nothing of packrt's, so those of an earlier run will do.
    if (WORK / "large.gguf").exists() or not (WORK / "large-int4.gguf").exists():
        write_files()
    for kind in KINDS:
        packrt_compile.compile(WORK / f"large-{kind}.gguf", WORK / f"large-{kind}", check=False)


def main() -> None:
    WORK.mkdir(exist_ok=True)
    prepare()
    os.environ["BENCH_ONLY_SHORT"] = "1"
    rows = []
    for kind in KINDS:
        found = peer.speeds(f"large-{kind}", peer.QUESTION, rounds=3)
        for key in (key for key in CASES if "3000" not in key):
            (label, *targets), unit = CASES[key], "bytes" if key == "peak" else "ns"
            sides = found["ours"][key], found["llama"][key]
            rows.append([f"{KINDS[kind]}: {label}", *sides, targets[kind != "f16"], unit])
    (WORK / "large.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()

"""Measures SmolLM2 on packrt, llama.cpp and TVM's runtime, and writes WORK/results.json.

Usage: language_peer.py WORK LLAMA_CPP_PREFIX PACKRT
"""

import json
import re
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import packrt
import packrt_compile
from packrt_compile.check.running import Loaded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
KINDS = {"f16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
# With the targets for float16, and for integers.
CASES = {
    "prompt256": ("a prompt of 256", 1.2, 0.45),
    "token256": ("each token after it", 1, 0.6),
    "prompt3000": ("a prompt of 3,000", 1.2, 0.45),
    "token3000": ("each token after it", 1, 0.6),
    "first": ("from the start to the first token", 0.8, 0.8),
    "peak": ("peak memory", 1.1, 1.1),
}
CHAT_CASES = {
    "schema": ("a token under a JSON schema, over a free one", 1.1),
    "gap": ("a reply's longest gap beside a prompt of 1,500, over its usual one", 4),
    "prompt": ("that prompt, over its time alone", 1.3),
}
ROUNDS = 5
HERE = Path(__file__).resolve().parent
WORK, PREFIX, PACKRT = map(Path, sys.argv[1:])
LLAMA, GENERATE, CHAT = WORK / "llama_cpp", *map(PACKRT.with_name, ("generate", "chat"))

Figures = dict[str, float]
Rounds = dict[str, list[float]]


def write_gguf(*parts: Any) -> None:
    runpy.run_path(str(HERE.parent / "compile/tests/gguf_files.py"))["write"](*parts)


def build_peer() -> None:
    packages = next(PREFIX.glob("lib/python3*/site-packages"))
    cc, lib = (
        ["cc", "-O2", "-march=native", "-pthread", "-Wno-deprecated-declarations"],
        packages / "llama_cpp/lib",
    )
    linked = [f"-L{lib}", "-lllama", "-lggml-cpu", "-lggml-base", f"-Wl,-rpath,{lib}"]
    run(*cc, f"-I{packages}/include", HERE / "llama_cpp.c", *linked, "-o", LLAMA)
    run(*cc, HERE / "bandwidth.c", "-o", WORK / "bandwidth")


def prepare(model: Any, tokenizer: Any) -> None:
    WORK.mkdir(exist_ok=True)
    write_gguf(model, tokenizer, WORK / "f32.gguf")
    build_peer()
    packrt_compile.compile(MODEL, WORK / "f32", quantize="f32")
    for ours, theirs in KINDS.items():
        packrt_compile.compile(MODEL, WORK / ours, quantize=ours)
        run(LLAMA, "quantize", WORK / "f32.gguf", WORK / f"{ours}.gguf", theirs)


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def figures(*command: str | Path) -> Figures:
    return {name: float(value) for name, value in map(str.split, run(*command).splitlines())}


def start_up(*command: str | Path) -> Figures:
    """The time to the first output, and the peak memory."""
    start, pipe = time.perf_counter_ns(), subprocess.PIPE
    # A process that this one forked would start with its peak.
    with subprocess.Popen(["time", "-f", "%M", *command], stdout=pipe, stderr=pipe) as child:
        assert child.stdout
        assert child.stdout.read(1)
        first = time.perf_counter_ns() - start
        return {"first": first, "peak": int(child.communicate()[1].split()[-1]) << 10}


def in_turn(count: int, /, **sides: Callable[[], Figures]) -> dict[str, Rounds]:
    rounds = [{name: measure() for name, measure in sides.items()} for _ in range(count)]
    return {
        name: {key: [one[name][key] for one in rounds] for key in rounds[0][name]} for name in sides
    }


def speeds(kind: str, prompt: str, rounds: int = ROUNDS) -> dict[str, Rounds]:
    folder, file = WORK / kind, WORK / f"{kind}.gguf"
    once = ["generate", str(folder), QUESTION, "--max-tokens=1", "--temperature=0"]

    def llama(flash: str) -> Figures:
        return figures(LLAMA, "speed", file, flash) | start_up(LLAMA, "first", file, flash, prompt)

    sides = {
        "ours": lambda: figures(GENERATE, folder) | start_up(PACKRT, *once),
        "memory": lambda: {"bandwidth": float(run(WORK / "bandwidth"))},
    }
    if kind == "f32":
        sides["tvm"] = lambda: figures(sys.executable, HERE / "language_tvm.py", folder)
        return in_turn(rounds, **sides, eight=lambda: figures(GENERATE, folder, "8"))
    found = in_turn(rounds, **sides, flash=lambda: llama("1"), plain=lambda: llama("0"))
    found["llama"] = {
        key: min(found["flash"][key], found["plain"][key], key=statistics.median)
        for key in found["flash"]
    }
    return found


def divergence(logits: np.ndarray, want: Any) -> str:
    """The mean Kullback-Leibler divergence, and how often the likeliest token is the same."""
    got = torch.from_numpy(logits).reshape(want.shape).double().log_softmax(1)
    mean = (want.exp() * (want - got)).sum(1).mean()
    return f"{mean:.2g}; {(got.argmax(1) == want.argmax(1)).double().mean():.1%}"


def divergences(kind: str, tokens: list[int], want: Any) -> list[str]:
    driver = Loaded(WORK / kind / "model.so", WORK / kind, "cpu")
    driver.create_cache(1, 512, 512)
    driver.builtin("kv_state_add_sequence", driver.cache, 0)
    cells = [divergence(driver.forward("batch_verify", {0: tokens}).copy(), want), "", ""]
    if kind != "f32":
        np.array(tokens, "int32").tofile(WORK / "tokens")
        run(LLAMA, "logits", WORK / f"{kind}.gguf", "0", WORK / "tokens", WORK / "logits")
        size = (WORK / f"{kind}.gguf").stat().st_size
        cells[1:] = f"{size / 2**20:.0f} MiB", divergence(np.fromfile(WORK / "logits", "f4"), want)
    return cells


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prepare(model, tokenizer)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    story = packrt.LanguageModel(WORK / "f32").generate(
        "Tell me a story.", temperature=0, max_tokens=100
    )
    list(story)
    greedy = model.generate(
        torch.tensor([story.prompt_tokens]), max_new_tokens=100, do_sample=False
    )
    if greedy[0].tolist() != story.prompt_tokens + story.tokens:
        raise RuntimeError("the greedy tokens differ from those of Transformers")
    text = re.sub(r"\s+", " ", (HERE.parent / "LICENSE").read_text())
    tokens = tokenizer.encode(text)[:256] + greedy[0].tolist()
    with torch.no_grad():
        want = model(torch.tensor([tokens])).logits[0].double().log_softmax(1)

    rows, details = (
        [],
        [
            "| Weights | Size | Divergence | llama.cpp's size | Its divergence | Bandwidth used |",
            "|---|--:|--:|--:|--:|--:|",
        ],
    )
    for kind in ("f32", *KINDS):
        found = speeds(kind, prompt)
        ours, bandwidth = found["ours"], statistics.median(found["memory"]["bandwidth"])
        if kind == "f32":
            tvm, eight, own = (found[side]["token32"] for side in ("tvm", "eight", "ours"))
            rows.append(["f32: each token, over TVM's runtime", own, tvm, 0.95])
            rows.append(["f32: each token from eight callers, over one", eight, own, 0.33])
        for key, (label, *targets) in CASES.items() if kind != "f32" else ():
            unit, target = "bytes" if key == "peak" else "ns", targets[kind != "f16"]
            rows.append([f"{kind}: {label}", ours[key], found["llama"][key], target, unit])
        if kind in ("f32", "int8"):
            lines = [x.split() for _ in range(ROUNDS) for x in run(CHAT, WORK / kind).splitlines()]
            for key, (label, target) in CHAT_CASES.items():
                sides = zip(*(map(float, x[1:]) for x in lines if x[0] == key), strict=True)
                rows.append([f"{kind}: {label}", *sides, target])
        size = sum(shard.stat().st_size for shard in (WORK / kind).glob("*.bin"))
        read = size / statistics.median(ours["token32"]) * 1e9
        used = f"{read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
        cells = [kind, f"{size / 2**20:.0f} MiB", *divergences(kind, tokens, want), used]
        details.append(f"| {' | '.join(cells)} |")
    print("\n".join(details), file=sys.stderr)
    texts = {"language_details": "\n".join(details)}
    (WORK / "results.json").write_text(json.dumps({"rows": rows, "texts": texts}))


if __name__ == "__main__":
    main()

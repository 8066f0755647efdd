"""The command for Windows, as the group `windows` builds it, on what the compiler writes."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import packrt_compile

PACKRT = ["wine", os.environ["PACKRT_TEST_COMMAND"]]
LLM = Path(os.environ["PACKRT_TEST_FIXTURES"]) / "llm"


def test_minilm_agrees_with_onnx_runtime_in_a_folder_with_accents(tmp_path):
    (folder := tmp_path / "mes modèles 日本").mkdir()
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    packrt_compile.compile(source, folder / "été.DLL", target="x86_64-windows", progress=print)
    compare = sys.executable, Path(__file__).with_name("same_as_onnx_runtime.py")
    subprocess.run([*compare, source, folder / "été.DLL", *PACKRT], cwd=folder, check=True)

    np.save(folder / "input_ids", np.full((1, 4), 101000))
    words = [*PACKRT, "run", "été.DLL", "input_ids.npy", "attention_mask.npy", "token_type_ids.npy"]
    failed = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert failed.returncode == 1 and "101000" in failed.stderr


def test_each_width_of_float_converts_as_on_numpy(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (double[n] x) => (float16[n] y, double[n] z) {
        y = Cast<to = 10>(x)  twice = Add(y, y)  b = Cast<to = 16>(twice)  z = Cast<to = 11>(b)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    packrt_compile.compile(tmp_path / "m.onnx", tmp_path / "m.dll", target="x86_64-windows")
    np.save(tmp_path / "x", x := np.linspace(-300, 300, 77))
    subprocess.run([*PACKRT, "run", "m.dll", "x.npy", "--out", "."], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "0.npy"), x.astype("float16"))
    np.testing.assert_allclose(np.load(tmp_path / "1.npy"), 2 * x, rtol=2**-7)


def test_the_tiny_llama_replies_as_on_transformers():
    case = json.loads((LLM / "greedy.json").read_text())[0]
    words = ["generate", LLM / "chat", case["chat"][0][1], "--max-tokens=40", "--temperature=0"]
    assert json.loads(subprocess.check_output([*PACKRT, *words, "--json"]))["text"] == case["text"]


def test_ctrl_c_ends_a_reply():
    words = ["generate", LLM / "chat", "--raw", "--temperature=0", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = subprocess.Popen([*PACKRT, *words], text=True, **pipes)
    child.stdin.write("the cat\n" * 1000)
    child.stdin.flush()
    assert json.loads(child.stdout.readline())["tokens"]
    child.send_signal(signal.SIGINT)
    printed, _ = child.communicate(timeout=60)
    assert child.returncode == 130 and printed.count("\n") < 900


def test_a_console_shows_any_letter():
    ours, theirs = pty.openpty()
    subprocess.run([*PACKRT, "inspect", "été.dll"], stdin=theirs, stdout=theirs, stderr=theirs)
    assert "été.dll" in re.sub(r"\x1b\[[?0-9;]*\w", "", os.read(ours, 1 << 16).decode())


def test_serve_says_what_to_do():
    refused = subprocess.run([*PACKRT, "serve"], capture_output=True, text=True)
    assert refused.returncode == 1 and "WSL" in refused.stderr

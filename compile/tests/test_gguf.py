"""GGUF files, against the model that was written to them, and against llama.cpp."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import packrt
import packrt_compile
from packrt_compile.language import gguf_blocks

from gguf_files import write
from language import CHAT, drive, logits_of, make
from test_families import LINEAR, LONG, ORIGINAL, YARN, assert_same_tokens, prompt

TOKENIZER = transformers.PreTrainedTokenizerFast.from_pretrained(CHAT)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
CASES = {
    "llama": {"rope_parameters": LLAMA3 | ORIGINAL},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}
    | {"sliding_window": 20, "rope_scaling": LINEAR},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 32},
    "phi3": {"rope_parameters": LONG | {"attention_factor": 1.2}, **ORIGINAL},
    "smollm3": {"num_hidden_layers": 4},
    "olmo2": {},
}
TEXTS = ["The cat's  café,\n\n 12345 été 日本!", " I'LL   go/\nHomeTown <|end|>x", "a\tb  "]


def made(family, **settings):
    usual = {"pad_token_id": 0, "max_position_embeddings": 192, "intermediate_size": 96}
    return make(family, **json.loads(json.dumps(CASES[family])) | usual | settings)


def our_logits(path, tokens, ending="", **options):
    packrt_compile.compile(path, folder := path.with_suffix(""), **options)
    driver = drive(folder, "cpu")
    driver.builtin("kv_state_add_sequence", driver.cache, 0)
    return driver.forward(f"batch_verify{ending}", {0: tokens}).copy()


def on_llama_cpp(path, **job):
    script = Path(__file__).with_name("on_llama_cpp.py")
    command = [os.environ["PACKRT_TEST_LLAMA_CPP"], script, path, json.dumps(job, default=str)]
    said = subprocess.check_output(command, env={"PATH": os.environ["PATH"]})
    return np.load(f"{job.get('to', path)}.npy"), json.loads(said)


def test_a_file_gives_its_model_tokenizer_and_template(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(write(model := made("llama"), TOKENIZER, tmp_path / "Tiny.GGUF", cut="gpt-2"))
    assert_same_tokens(model, "Tiny-packrt")
    chat = [{"role": "user", "content": TEXTS[0]}]
    want = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert packrt.LanguageModel("Tiny-packrt").encode(chat) == want
    assert "compiles to a folder" in command("Tiny.GGUF", "-o", "m.so", status=1)
    Path("cut.gguf").write_bytes(Path("Tiny.GGUF").read_bytes()[:-999])
    assert "expected a whole GGUF file" in command("cut.gguf", status=1)


@pytest.mark.parametrize(("kind", "share"), [("Q8_0", 0.32), ("Q4_1", 0.24)])
def test_quantised_weights_keep_their_values_and_size(tmp_path, kind, share):
    model, own = made("qwen3"), gguf.GGMLQuantizationType[kind]
    path = write(model, TOKENIZER, tmp_path / "m.gguf", kind)
    for value in (value for value in model.parameters() if value.ndim == 2):
        value.data = torch.tensor(gguf.dequantize(gguf.quantize(value.data.numpy(), own), own))
    got = our_logits(path, prompt(30), precision="f32")
    np.testing.assert_allclose(got, logits_of(model, prompt(30)), atol=1e-3)
    stored = sum(shard.stat().st_size for shard in (tmp_path / "m").glob("*.bin"))
    assert stored < share * 4 * model.num_parameters()


@pytest.mark.parametrize("name", gguf_blocks._BLOCKS)
def test_any_bits_of_each_type_become_the_same_values(name):
    kind, block = gguf.GGMLQuantizationType[name], gguf_blocks._BLOCKS[name]
    (count, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(0)
    raw = random.integers(256, size=(600, size), dtype="uint8")
    factors = raw.view("float16")[:, block.factor // 2 :][:, : 1 + block.has_offset]
    factors[:] = random.choice([0, -0.01, 0.003, 1], factors.shape)
    tensor = SimpleNamespace(shape=[2 * count, 300], tensor_type=kind, data=raw.reshape(300, -1))
    stored = gguf_blocks.stored(tensor)
    parts, want = stored.parts(), stored.read()
    got = (parts["digit"] - parts["zero"]) * parts["scale"]
    np.testing.assert_allclose(got, want, 0, 1e-6 * abs(want).max() * block.has_offset)
    assert -128 <= parts["digit"].min() <= parts["digit"].max() < (8 if name[1] in "234" else 128)


@pytest.mark.deep
@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_gives_the_same_logits(tmp_path, family):
    path, tokens = write(made(family), TOKENIZER, tmp_path / "m.gguf"), prompt(60)
    got = our_logits(path, tokens, "_long" * (family == "phi3"))
    np.testing.assert_allclose(got, on_llama_cpp(path, tokens=tokens)[0], atol=0.03)


@pytest.mark.deep
@pytest.mark.parametrize("kind", "Q8_0 Q4_0 Q5_1 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_XS".split())
def test_llama_cpp_on_files_that_it_quantised(tmp_path, kind):
    """It rounds the activations to 8 bits."""
    model = made("llama", hidden_size=256, intermediate_size=256)
    for value in (value for value in model.parameters() if value.ndim == 2):
        value.data /= 4
    path, tokens = write(model, TOKENIZER, tmp_path / "f32.gguf"), prompt(40)
    want, _ = on_llama_cpp(path, tokens=tokens, quantize=kind, to=tmp_path / "m.gguf")
    for precision in ("f32", None):
        got = our_logits(tmp_path / "m.gguf", tokens, precision=precision)
        assert np.linalg.norm(got - want) < 0.04 * np.linalg.norm(want)


@pytest.mark.deep
@pytest.mark.parametrize("cut", [None, *"gpt-2 smollm llama-bpe qwen2 dbrx tekken gpt-4o".split()])
def test_llama_cpp_gives_the_same_tokens(tmp_path, cut):
    text = (Path(__file__).parents[1] / "README.md").read_text() + " ".join(TEXTS * 50)
    if cut:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        trained.train_from_iterator([text], 900, 1, False, ["<|start|>", "<|end|>"])
    else:
        trained = tokenizers.SentencePieceBPETokenizer()
        bytes_ = [f"<0x{number:02X}>" for number in range(256)]
        trained.train_from_iterator(
            [text[:-999].replace("\n", " ").replace("\t", "")],
            900,
            1,
            ["<|start|>", "<|end|>", *bytes_],
        )
    file = json.loads(trained.to_str())
    del file["added_tokens"][2:]
    built = tokenizers.Tokenizer.from_str(json.dumps(file))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=built, bos_token="<|start|>", eos_token="<|end|>"
    )
    path = write(made("llama", vocab_size=900), tokenizer, tmp_path / "m.gguf", cut=cut)
    packrt_compile.compile(path, tmp_path / "m", check=False)
    ours, texts = packrt.LanguageModel(tmp_path / "m"), [*TEXTS, text[:3000], "🙂 ß"]
    assert [ours.encode(x, raw=True) for x in texts] == on_llama_cpp(path, tokens=[2], texts=texts)[
        1
    ]
    assert ours.decode(ours.encode(texts[0], raw=True)) == texts[0]

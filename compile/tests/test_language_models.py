"""Compiling language models, and generating from Python."""

import gc
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import packrt
import packrt_compile
from packrt_compile.ir.encodings import ENCODINGS, Encoding

from language import CHAT, VOCABULARY, compile_model, logits_of, make, save
from support import GPU

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONG = [token % 299 + 2 for token in range(0, 4200, 7)]  # more than a step takes


def first_logits(model, prompt):
    seen = []
    list(model.generate(prompt, max_tokens=1, adjust_logits=lambda _, logits: seen.append(logits)))
    return seen[0]


@pytest.mark.parametrize(
    ("family", "settings", "prompt"),
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 24, "mlp_bias": True}, LONG),
        ("qwen2", {"tie_word_embeddings": True, "hidden_size": 40}, LONG[:21]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, LONG[:200]),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, family, settings, prompt):
    source = make(family, **settings)
    report = packrt_compile.compile(save(source, tmp_path, max_shard_size="60KB"), tmp_path / "out")
    assert report.largest_difference < 1e-3
    want = source.generate(torch.tensor([prompt]), max_new_tokens=30)[0, len(prompt) :].tolist()
    generation = packrt.LanguageModel(tmp_path / "out").generate(
        prompt, temperature=0, max_tokens=30
    )
    list(generation)
    assert generation.tokens == want


@pytest.mark.parametrize(
    ("family", "quantize", "target"),
    [
        ("llama", "f16", None),
        ("gpt2", "int8", "x86-64"),
        ("llama", "int4", None),
        ("gpt2", "int4", GPU),
    ],
)
def test_weights_that_fit_their_bits_lose_nothing(tmp_path, family, quantize, target):
    source, random = make(family), np.random.default_rng(0)
    for name, weight in source.named_parameters():
        if weight.ndim == 2 and "wpe" not in name:
            is_table = weight.shape[0] == VOCABULARY
            most = 8 if quantize == "int4" and not is_table else 127
            # Whole steps, of which every eighth is a block's largest. Each row has its own step.
            matrix = weight.data.T if family == "gpt2" and not is_table else weight.data
            whole = random.integers(1 - most, most, matrix.shape)
            whole[:, ::8] = -most
            steps = random.choice([1, -1, 0.5], (len(matrix), 1)) / 2 ** most.bit_length()
            matrix[:] = torch.tensor(whole * steps / 2)
    folder = compile_model(source, tmp_path, quantize=quantize, precision="f32", target=target)
    model = packrt.LanguageModel(folder, GPU if target == GPU else "cpu")
    np.testing.assert_allclose(
        first_logits(model, LONG[:40]), logits_of(source, LONG[:40])[-1], 1e-3, 1e-3
    )


def test_the_model_is_not_built_in_pytorch(tmp_path, monkeypatch):
    source = make("gpt2")
    folder = save(source, tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save(source.transformer.state_dict(), folder / "pytorch_model.bin")
    monkeypatch.setattr(transformers.PreTrainedModel, "__init__", None)
    packrt_compile.compile(folder, tmp_path / "named.so", kind="folder", check=False)
    got = first_logits(packrt.LanguageModel(tmp_path / "named.so"), LONG[:9])
    np.testing.assert_allclose(got, logits_of(source, LONG[:9])[-1], 1e-3, 1e-3)


def test_weights_of_several_types_are_all_exact(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    source = make("qwen2", num_hidden_layers=1, rope_parameters=rope)
    weights = {k: x.bfloat16() if x.ndim == 2 else x for k, x in source.state_dict().items()}
    (save(source.bfloat16(), tmp_path) / "model.safetensors").unlink()
    torch.save({**weights, "step": 5}, tmp_path / "source/pytorch_model.bin")
    assert packrt_compile.compile(tmp_path / "source", tmp_path / "out").largest_difference < 1e-3


def test_the_check_does_not_take_the_rounding_on_trust(tmp_path, monkeypatch):
    honest = Encoding.encode
    monkeypatch.setattr(Encoding, "encode", lambda self, matrix: honest(self, matrix * 0.9))
    with pytest.raises(packrt_compile.CompileError, match="weights of 8 bits are off by"):
        compile_model(make("llama", num_hidden_layers=1), tmp_path, quantize="int8")


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.09)])
def test_rounding_loses_no_more_than_its_steps(bits, error):
    matrix = np.random.default_rng(0).standard_normal((64, 256), "float32")
    matrix[3] = 0
    rounded = ENCODINGS[f"int{bits}"].rounded(matrix)
    assert (rounded - matrix).std() < error
    assert not rounded[3].any()


@pytest.mark.deep
def test_the_commands(tmp_path):
    source = save(make("llama").bfloat16(), tmp_path)
    (tmp_path / "source-packrt").mkdir()
    subprocess.run(
        ["packrt-compile", source / "config.json", "--quantize", "INT8"], cwd=tmp_path, check=True
    )
    command = [os.environ["PACKRT_TEST_COMMAND"], "generate", tmp_path / "source-packrt", "Hello"]
    reply = json.loads(subprocess.check_output([*command, "--json", "--seed=1", "--max-tokens=9"]))
    model = packrt.LanguageModel(tmp_path / "source-packrt")
    assert reply["text"] == "".join(model.generate("Hello", seed=1, max_tokens=9))


def test_what_cannot_be_compiled(tmp_path):
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    for message, model, output, options in [
        ("longrope, got dynamic", make("llama", rope_parameters=dynamic), "out", {}),
        ("divide the 4 of queries, got 3", make("llama", num_key_value_heads=3), "out", {}),
        ("is_causal", make("llama", is_causal=False), "out", {}),
        ("got mish", make("llama", hidden_act="mish"), "out", {}),
        ("int8, int4, got 'q4'", make("llama"), "out", {"quantize": "q4"}),
        ("gemma is not supported .* gpt2, llama, .*qwen2", make("gemma"), "out", {}),
        ("did not write", make("llama"), "source", {}),
        ("lack the weights", make("llama").model, "out", {}),
    ]:
        with pytest.raises(packrt_compile.CompileError, match=message):
            compile_model(model, tmp_path, output, **options)
        assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.fixture
def chat():
    return packrt.LanguageModel(CHAT)


def test_prompts_of_each_kind(chat):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(CHAT)
    messages = [{"role": "user", "content": "the café {{ 1 + 1 }}"}]
    want = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.encode(messages) == chat.encode(messages[0]["content"]) == chat.encode(want) == want
    assert chat.encode("a<|end|>", raw=True) == tokenizer.encode("a<|end|>")
    for prompt in (b"bytes", 5, [-1], [{"role": "user"}]):
        with pytest.raises(TypeError, match="expected a text"):
            chat.generate(prompt)
    with pytest.raises(packrt.InputError, match="has 257 tokens, and the context holds 256"):
        chat.generate([5] * 257)


def test_a_tokenizer_that_marks_spaces_and_falls_back_on_bytes(tmp_path):
    words = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{n:02X}>" for n in range(256)),
        "▁",
        "a",
        "b",
        "▁a",
        "▁b",
    ]
    tokenizer = transformers.LlamaTokenizer(
        {w: n for n, w in enumerate(words)}, [("▁", "a"), ("▁", "b")]
    )
    folder = shutil.copytree(CHAT, tmp_path / "chat")
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    model, tokens = (
        packrt.LanguageModel(folder),
        tokenizer.encode("a b 日本a😀😀 b", add_special_tokens=False),
    )
    assert (
        model.encode("a b 日本a😀😀 b", raw=True)
        == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode("a b 日本a😀😀 b")
        .ids
    )

    def pieces(prompt, reply):
        def force(done, logits):
            logits[reply[len(done)]] = 1e9

        return list(model.generate(prompt, raw=True, max_tokens=len(reply), adjust_logits=force))

    def bytes_of(data):
        return [3 + byte for byte in data]

    assert pieces(tokens[:1], tokens[1:]) == [" b", " ", "日", "本", "a", "😀", "😀", " b"]
    assert pieces("a 你好", bytes_of("世界".encode())) == ["世", "界"]
    assert pieces("a 😀\n", bytes_of(b"\nok")) == ["\n", "o", "k"]
    broken = [*bytes_of(b"\n\xf0\x9f"), *tokens[:2]]
    assert "".join(pieces("a", broken)) == "\n\ufffd\ufffd a b"


def test_threads_get_the_replies_that_they_would_get_alone(chat):
    def reply(seed):
        return "".join(chat.generate(f"Question {seed}", seed=seed, top_k=5, max_tokens=40))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(12))) == list(map(reply, range(12)))
    assert chat._usage()["pages"] == 0


def test_logits_can_be_replaced_and_errors_come_through(chat):
    [letter] = chat.encode("x", raw=True)

    def only_x(tokens, logits):
        if len(tokens) == 3:
            raise LookupError("mine")
        return np.where(np.arange(len(logits)) == letter, logits, -np.inf)

    assert list(chat.generate("Hi", adjust_logits=only_x, max_tokens=3)) == ["x"] * 3
    assert list(chat.generate("Hi", adjust_logits=only_x, stop="xx")) == []
    with pytest.raises(LookupError, match="mine"):
        list(chat.generate("Hi", adjust_logits=only_x))
    generation = chat.generate("Hi", adjust_logits=only_x)
    assert (next(generation), generation.finish) == ("x", None)
    assert chat._usage()["pages"] > 0
    generation.close()
    assert (list(generation), generation.tokens, chat._usage()["pages"]) == ([], [letter], 0)


def test_a_generation_in_a_cycle_is_collected(chat):
    def start():
        generation = chat.generate(
            "Hi", temperature=0, adjust_logits=lambda *_: generation and None
        )
        next(generation)

    start()
    gc.collect()
    assert chat._usage()["pages"] == 0

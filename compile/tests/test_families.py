"""Each family's greedy tokens against Transformers', and the other files that models come in."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import packrt
import packrt_compile

from language import VOCABULARY, compile_model, drive, logits_of, make, save
from support import GPU

LOCAL = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
ORIGINAL = {"original_max_position_embeddings": 48}
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONG = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1, 1.1, 1.2, 1.5, 2, 3], "long_factor": [1, 2, 3, 5, 8, 13]}
CASES = {
    "mistral": {"sliding_window": 20, "rope_parameters": LINEAR},
    "qwen3": {"head_dim": 24, "use_sliding_window": True, **LOCAL, "rope_parameters": YARN},
    "gemma3_text": {
        "head_dim": 32,
        **LOCAL,
        "rope_scaling": LINEAR,
        "final_logit_softcapping": 9.0,
    },
    "phi3": {"sliding_window": 50, "rope_parameters": LONG, **ORIGINAL},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    "olmo2": {"attention_bias": True},
}


def made(family, **settings):
    given = json.loads(json.dumps(CASES.get(family, {})))
    return make(family, **given | {"pad_token_id": 0, "max_position_embeddings": 192} | settings)


def prompt(length):
    return np.random.default_rng(length).integers(2, VOCABULARY, size=length).tolist()


def assert_same_tokens(model, folder, device="cpu"):
    """Together, so that short and long sequences meet in the cache."""
    ours, settings = packrt.LanguageModel(folder, device), {"logit_bias": {1: -np.inf}}
    prompts = [prompt(5), prompt(40), prompt(40) + prompt(60)]
    replies = [ours.generate(tokens, max_tokens=20, **settings) for tokens in prompts]
    while any([next(reply, None) for reply in replies]):  # noqa: C419
        pass
    for tokens, reply in zip(prompts, replies, strict=True):
        want = model.generate(torch.tensor([tokens]), max_new_tokens=20, suppress_tokens=[1])
        assert reply.tokens == want[0, len(tokens) :].tolist()


@pytest.mark.parametrize("family", CASES)
def test_greedy_tokens_past_the_window(tmp_path, family):
    assert_same_tokens(model := made(family), folder := compile_model(model, tmp_path))
    on_tvm = drive(folder)
    on_tvm.builtin("kv_state_add_sequence", on_tvm.cache, 0)
    logits = [on_tvm.forward("batch_verify", {0: prompt(45)[part]}) for part in np.s_[:30, 30:]]
    np.testing.assert_allclose(np.concatenate(logits), logits_of(model, prompt(45)), atol=2e-3)


@pytest.mark.deep
def test_windows_on_a_gpu(tmp_path):
    model = made("mistral")
    assert_same_tokens(model, compile_model(model, tmp_path, target=GPU, check=False), GPU)


def test_the_text_part_of_a_model_that_sees(tmp_path):
    text = made("gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    assert_same_tokens(text, compile_model(whole, tmp_path))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_any_width_is_quantised(tmp_path, quantize):
    model, said = make("llama", hidden_size=60, head_dim=14, intermediate_size=171), []
    folder = compile_model(model, tmp_path, quantize=quantize, progress=said.append)
    assert not any("stay float32" in line or "not compared" in line for line in said)
    stored = sum(shard.stat().st_size for shard in folder.glob("*.bin"))
    assert stored < 0.4 * 4 * model.num_parameters()


def test_a_setting_is_never_passed_over(tmp_path):
    for name, model in {
        "attn_logit_softcapping": made("gemma3_text", attn_logit_softcapping=5.0),
        "use_bidirectional_attention": made("gemma3_text", use_bidirectional_attention=True),
        "add_cross_attention": make("gpt2", add_cross_attention=True),
        "alpha": made("llama", rope_parameters=LINEAR | {"alpha": 2}),
    }.items():
        with pytest.raises(packrt_compile.CompileError, match=f"`{name}`"):
            compile_model(model, tmp_path)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
        ),
        ("smollm3", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["norm"]}),
        (
            "smollm3",
            {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["embed_tokens"]},
        ),
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_an_adapter_is_merged(tmp_path, family, settings):
    source = save(make(family, pad_token_id=0), tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    torch.manual_seed(0)
    for value in (value for value in tuned.parameters() if value.requires_grad):
        value.data += torch.randn_like(value) * 0.1
    tuned.save_pretrained(tmp_path / "adapter")
    packrt_compile.compile(tmp_path / "adapter", tmp_path / "out")
    assert_same_tokens(tuned, tmp_path / "out")

    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(packrt_compile.CompileError, match="`init_lora_weights` = 'pissa'"):
        packrt_compile.compile(tmp_path / "adapter", tmp_path / "out")

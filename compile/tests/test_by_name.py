"""Hugging Face models that become several functions."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import packrt
import packrt_compile

TOWER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
IDS = torch.tensor([[3, 4, 5, 6, 49], [7, 8, 49, 0, 0]])
TEXTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


def compiled(folder, **options):
    report = packrt_compile.compile(folder, folder / "m.so", **options)
    assert report.largest_difference < 1e-3
    return packrt.Model(packrt.load_module(report.library))


def close(got, want):
    np.testing.assert_allclose(got.numpy(), want.detach().numpy(), 1e-4, 1e-4)


def sentence_model(folder, pooling, *more):
    torch.manual_seed(0)
    body = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, initializer_range=0.5, **TOWER)
    )
    body.eval().save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in more}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in kinds.items()
        ],
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return body(**TEXTS).last_hidden_state


def test_sentences(tmp_path):
    modes = {
        f"pooling_mode_{x}": True for x in ("cls_token", "max_tokens", "mean_tokens", "lasttoken")
    }
    hidden, dense = sentence_model(tmp_path, modes, "Dense", "Normalize"), torch.nn.Linear(64, 6)
    safetensors.torch.save_file(
        dense.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors"
    )
    texts = hidden[0], hidden[1, :3]
    pooled = torch.stack([torch.cat([x[0], x.amax(0), x.mean(0), x[-1]]) for x in texts])
    model, inputs = compiled(tmp_path), TEXTS | {"token_type_ids": IDS * 0}
    close(
        model.run(**inputs)["sentence_embedding"],
        torch.nn.functional.normalize(dense(pooled).tanh()),
    )
    close(model["tokens"](**inputs), hidden)


def test_a_module_that_is_unknown_is_not_left_out(tmp_path):
    sentence_model(tmp_path, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(packrt_compile.CompileError, match="the module LSTM"):
        compiled(tmp_path)


@pytest.mark.deep
def test_texts_and_images(tmp_path):
    text = TOWER | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 49}
    vision = TOWER | {"image_size": 16, "patch_size": 8}
    source = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    )
    source.eval().save_pretrained(tmp_path)
    model, images = compiled(tmp_path), torch.randn(3, 3, 16, 16)
    want = source(**TEXTS, pixel_values=images)
    close(model["text"](**TEXTS), want.text_embeds)
    close(model["image"](images), want.image_embeds)


@pytest.mark.deep
def test_encoding_and_decoding(tmp_path):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 1, "num_heads": 4}
    source = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=2048, **sizes)
    )
    source.eval().save_pretrained(tmp_path)
    report = packrt_compile.compile(tmp_path, tmp_path / "m.so", weights_apart=True)
    assert report.largest_difference < 1e-3
    assert report.weights.stat().st_size < 1.02 * 4 * source.num_parameters()
    model = packrt.Model(
        packrt.load_module(report.library), weights=packrt.load_weights(report.weights)
    )
    tokens = torch.tensor([[0, 9, 8, 7], [0, 5, 5, 6]])
    want = source(**TEXTS, decoder_input_ids=tokens)
    close(model["main"](**TEXTS), want.encoder_last_hidden_state)
    cache, memory = model["encode"](**TEXTS)
    for step, token in enumerate(tokens.T):
        logits, cache = model["decode"](token.clone(), cache, memory, TEXTS["attention_mask"])
        close(logits, want.logits[:, step])


BART = {"vocab_size": 50, "d_model": 16, "init_std": 0.5} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


@pytest.mark.deep
def test_a_classifier_keeps_its_decoder(tmp_path):
    config = transformers.BartConfig(eos_token_id=49, pad_token_id=0, **BART)
    source = transformers.BartForSequenceClassification(config).eval()
    source.save_pretrained(tmp_path)
    model = compiled(tmp_path, target="native")
    close(model.run(**TEXTS)["logits"], source(**TEXTS).logits)
    mixed = torch.tensor([[5, 6, 7, 49], [49, 5, 49, 49]])
    alone = torch.cat([source(text[None]).logits for text in mixed])
    close(model["main"](mixed, torch.ones_like(mixed)), alone)
    with pytest.raises(packrt.InputError):  # a text has no end
        model["main"](IDS[:, :4].clone(), torch.ones_like(mixed))


@pytest.mark.deep
def test_a_reader_of_images_that_lacks_its_pooler(tmp_path):
    vision = transformers.ViTConfig(image_size=16, patch_size=8, **TOWER)
    source = transformers.VisionEncoderDecoderModel(
        encoder=transformers.ViTModel(vision, add_pooling_layer=False),
        decoder=transformers.TrOCRForCausalLM(transformers.TrOCRConfig(**BART)),
    )
    source.eval().save_pretrained(tmp_path)
    model, images = compiled(tmp_path, target="native"), torch.randn(2, 3, 16, 16)
    want, (cache, memory) = source(images, decoder_input_ids=IDS), model["encode"](images)
    for step, token in enumerate(IDS.T):
        logits, cache = model["decode"](token.clone(), cache, memory)
        close(logits, want.logits[:, step])

"""Models from Hugging Face folders, and from a mock of the hub on loopback."""

import http.server
import json
import shutil
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import packrt

from language import make, save
from support import parse

SIZES = {"vocab_size": 40, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 30, "type_vocab_size": 1}


def load(path):
    return packrt.Model(packrt.load_module(path))


def test_a_hugging_face_folder(tmp_path, command):
    config = transformers.RobertaConfig(**SIZES, max_position_embeddings=70)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path / "tiny")
    assert "largest difference" in command(tmp_path / "tiny", "-o", tmp_path / "m.so")
    model, ids = load(tmp_path / "m.so"), np.full((1, 69), 5)
    assert list(model.run(input_ids=ids[:, 1:], attention_mask=np.ones((1, 68), "i8"))) == [
        "logits"
    ]
    with pytest.raises(packrt.InputError, match="input_ids"):
        model.run(input_ids=ids, attention_mask=np.ones_like(ids))
    assert model.run(input_ids=ids[:, :1], attention_mask=np.ones((1, 1), "i8"))


@pytest.mark.parametrize(("encoding", "name"), [("utf-8-sig", "m.so"), ("utf-16", "out")])
def test_settings_as_windows_saves_them(tmp_path, command, encoding, name):
    source = save(make("gpt2", n_layer=1), tmp_path)
    template = (source / "chat_template.jinja").read_text()
    for path in (*source.glob("*.json"), source / "chat_template.jinja"):
        path.write_text(path.read_text(), encoding=encoding)
    kind = "folder" if name == "out" else "library"
    assert "largest difference" in command(source, "-o", tmp_path / name, "--kind", kind)
    if kind == "folder":
        assert (tmp_path / "out/chat_template.jinja").read_text() == template


def test_a_class_that_takes_a_part_of_its_configuration(tmp_path, command):
    sizes = {k: v for k, v in SIZES.items() if "vocab" not in k} | {"image_size": 32}
    config = transformers.CLIPConfig(vision_config=sizes, architectures=["CLIPVisionModel"])
    transformers.CLIPVisionModel(config.vision_config).save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 32}}')
    assert "largest difference" in command(tmp_path, "-o", tmp_path / "m.so")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_clone_without_git_lfs(tmp_path, command, name):
    source = save(make("gpt2", n_layer=1), tmp_path)
    (source / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name} is a Git LFS pointer" in command(source, "-o", tmp_path / "out", status=1)


def test_an_image_model_takes_its_processors_size(tmp_path, command):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 24}}')
    command(tmp_path, "-o", tmp_path / "m.so")
    assert load(tmp_path / "m.so")["main"](np.ones((1, 3, 24, 24), "f4")).shape == (1, 2)


@pytest.mark.parametrize("lost", ["classifier", "layer.0.output.dense.bias", "pooler"])
def test_a_missing_weight_is_refused(tmp_path, command, lost):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    model.save_pretrained(tmp_path)
    kept = {name: x for name, x in model.state_dict().items() if lost not in name}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    printed = command(tmp_path, "-o", tmp_path / "m.so", "--no-check", status=1)
    assert "lacks" in printed and lost in printed


def test_a_body_saved_under_the_name_of_a_model_with_a_head(tmp_path, command):
    body = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).eval()
    body.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"architectures": ["BertForMaskedLM"]})
    )
    printed = command(tmp_path, "-o", tmp_path / "m.so", "--quiet")
    assert "only the body" in printed and "`pooler_output` is left out" in printed
    ids = torch.tensor([[3, 4, 5]])
    outputs = load(tmp_path / "m.so").run(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert list(outputs) == ["last_hidden_state"]
    np.testing.assert_allclose(outputs["last_hidden_state"], body(ids)[0].detach(), atol=1e-5)


@pytest.mark.parametrize("options", [[], ["-o", "out"], ["--quantize", "int8"]])
def test_folders_that_are_not_supported_say_why(tmp_path, command, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    for name, file, content, words in [
        ("lora", "adapter_config.json", '{"base_model_name_or_path": "a/b"}', "adapter for a/b"),
        ("gguf", "tiny.Q4_0.gguf", "GGUF", "expected a whole GGUF file"),
        ("empty", "notes.txt", "", "expected a model.onnx or a config.json"),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(content)
        assert words in command(name, *options, status=1)
    assert "expected a whole GGUF file" in command("gguf/tiny.Q4_0.gguf", *options, status=1)
    assert "family gemma is not supported" in command(
        save(make("gemma"), tmp_path), *options, status=1
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path/OWNER/NAME/resolve/REVISION`. Another owner's name is the error to give."""

    class Hub(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def send_error(self, *_):
            owner = self.path.split("/")[1]
            if self.path.endswith("flaky/resolve/main/model.onnx"):
                super().send_error(403)
                return
            self.send_response(401 if owner == "GatedRepo" else 404)
            if owner != "mirrored":
                self.send_header("X-Error-Code", "EntryNotFound" if owner == "me" else owner)
            self.end_headers()

        def end_headers(self):
            revision = self.path.split("/")[4].encode().hex()
            self.send_header("X-Repo-Commit", revision.ljust(40, "0"))
            self.send_header("ETag", revision)
            super().end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address, settings = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = settings.HUGGINGFACE_CO_URL_TEMPLATE.replace(settings.ENDPOINT, address)
        monkeypatch.setattr(settings, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(settings, "ENDPOINT", address)
        monkeypatch.setattr(settings, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(settings, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        yield settings
        server.shutdown()


@pytest.mark.parametrize("output", ["out", "out.so"])
def test_the_hubs_refusals(hub, command, monkeypatch, output):
    for owner, words in [
        ("GatedRepo", "is gated"),
        ("RepoNotFound", "nor a model on Hugging Face"),
        ("RevisionNotFound", "has no revision `v9`"),
    ]:
        assert words in command(f"{owner}/llama", "-o", output, "--revision", "v9", status=1)
    assert "did not give model.onnx" in command("me/flaky", "-o", "out.so", status=1)
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert "cannot be reached (HF_HUB_OFFLINE" in command("me/llama", "-o", output, status=1)


def test_a_mirror_that_gives_only_a_status(hub, tmp_path, command):
    (folder := tmp_path / "mirrored/tiny/resolve/main/onnx").mkdir(parents=True)
    shutil.move(parse(tmp_path, "(float[1] x) => (float[1] y) { y = Neg(x) }"), folder)
    command("mirrored/tiny")
    assert load("tiny.so")["main"](np.ones(1, "f4")).item() == -1


def test_a_revision(hub, tmp_path, command):
    for revision, operator in (("main", "Neg"), ("v2", "Abs")):
        (folder := tmp_path / "me/tiny/resolve" / revision).mkdir(parents=True)
        shutil.move(
            parse(tmp_path, f"(float[1] x) => (float[1] y) {{ y = {operator}(x) }}"), folder
        )
    for options, want in (([], -1), (["--revision", "v2"], 1)):
        command("me/tiny", *options)
        assert load("tiny.so")["main"](np.ones(1, "f4")).item() == want

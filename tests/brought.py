"""Real models compile with default options, and agree with ONNX Runtime."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import packrt
import packrt_compile

from brought_models import ALL, KOKORO, T5


def test_magika_runs_unchanged_on_a_session_of_ours(tmp_path, monkeypatch):
    import magika

    samples = [
        Path(__file__),
        Path(__file__).with_name("run"),
        Path(magika.__file__),
        Path("/bin/ls"),
    ]

    def identify(**options):
        return [(x.output.label, x.score) for x in magika.Magika(**options).identify_paths(samples)]

    expected, folder = identify(), tmp_path / "model"
    shutil.copytree(Path(magika.__file__).parent / "models/standard_v3_3", folder)
    packrt_compile.compile(folder / "model.onnx", tmp_path / "model.so")
    (tmp_path / "model.so").replace(folder / "model.onnx")
    monkeypatch.setattr(magika.magika, "rt", packrt)
    assert identify(model_dir=folder) == [(x, pytest.approx(n, abs=1e-4)) for x, n in expected]


@pytest.mark.parametrize("model", ALL, ids=lambda model: model.file.name)
def test_a_model(tmp_path, model):
    notes = []
    ours = model.compiled(tmp_path, progress=notes.append)
    assert model is KOKORO or not any("not compared" in note for note in notes)
    theirs = onnxruntime.InferenceSession(model.file.file(tmp_path))
    for inputs in model.cases.values():
        found, wanted = ours(**inputs), theirs.run(None, model.for_file(inputs))
        found = [x.numpy() for x in (found if isinstance(found, tuple) else [found])]
        if model.apart:
            wanted[1:] = [np.stack(wanted[1:])]
        if model is KOKORO:  # which has a test of its own
            assert found[0].shape == wanted[0].shape and np.isfinite(found[0]).all()
            continue
        if "forest" in model.file.name:  # rounding picks the label where two classes tie
            second, first = np.sort(wanted[1])[:, -2:].T
            found[0], wanted[0] = (x[first - second > 1e-4] for x in (found[0], wanted[0]))
        assert len(found) >= len(wanted)
        for got, want in zip(found, wanted, strict=False):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, 0, 1e-3 * np.abs(want).max(initial=0))


def test_kokoro_on_each_side_of_its_phases(tmp_path):
    """It takes the phases of bins that hold only rounding, so no two engines give one sound."""
    model, [inputs] = onnx.load(KOKORO.file.file(tmp_path)), KOKORO.cases.values()
    [node] = (node for node in model.graph.node if node.op_type == "STFT")
    port = onnx.helper.make_tensor_value_info(node.output[0], 1, [1, "frames", 11, 2])
    model.graph.output.append(port)
    sound, spectrum = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    model.graph.input.append(port)
    node.output[0] = model.graph.output[-1].name = "spectrum"
    onnx.save(model, cut := tmp_path / "cut.onnx")
    report = packrt_compile.compile(cut, tmp_path / "cut.so", target="native", check=False)
    found = packrt.Model(packrt.load_module(report.library)).run(**inputs, **{port.name: spectrum})
    for (_, got), want, share in zip(found.items(), (sound, spectrum), (1e-3, 0.03), strict=True):
        np.testing.assert_allclose(got.numpy(), want, 0, share * np.abs(want).max())


def test_the_example_translates(tmp_path):
    library = packrt_compile.compile(T5, tmp_path / "t5.so", target="native", check=False).library
    example = "cargo run -q --locked -p packrt-llm --example translate --".split()
    text = "translate English to German: The house is wonderful."
    printed = subprocess.check_output(
        [*example, library, hf_hub_download(T5, "tokenizer.json"), text], text=True
    )
    assert printed == "Das Haus ist wunderbar.\n"

"""Tensors, modules and models as pickles."""

import copy
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import packrt

from support import CLASSIC, DIGITS, MODERN, TESTS, placed, run_python


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.array(True),
        np.zeros((0, 3), "c8"),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.frombuffer(b"read-only", "u1"),
    ],
)
def test_a_tensor_comes_back_ready_for_kernels(array: np.ndarray, protocol: int) -> None:
    back = pickle.loads(pickle.dumps(packrt.from_dlpack(array), protocol))
    np.testing.assert_array_equal(back.numpy(), array, strict=True)
    assert (back.data_ptr() % 64, back.readonly) == (0, False)


def test_out_of_band_data_is_shared() -> None:
    tensor, buffers = packrt.tensor(np.arange(1000)), []
    pickled = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    assert len(pickled) < 200
    assert pickle.loads(pickled, buffers=buffers).data_ptr() == tensor.data_ptr()
    frozen = pickle.loads(pickled, buffers=[buffers[0].raw().toreadonly()])
    assert (frozen.data_ptr(), frozen.readonly) == (tensor.data_ptr(), True)
    assert copy.deepcopy(tensor).data_ptr() != tensor.data_ptr()
    for size in (7999, 8001):
        with pytest.raises(ValueError, match=str(size)):
            pickle.loads(pickled, buffers=[bytes(size)])


def test_a_model_runs_in_a_process_without_its_file(tmp_path: Path) -> None:
    path = Path(shutil.copy(DIGITS, tmp_path))
    model = packrt.Model(packrt.load_module(path))
    path.unlink()
    twice = pickle.dumps(pickle.loads(pickle.dumps(model)))
    (tmp_path / "model.pickle").write_bytes(twice)
    script = f"""
        import pickle, numpy as np
        rows = np.loadtxt({str(DIGITS.with_suffix(".txt"))!r}, "f4")
        print(pickle.load(open("model.pickle", "rb"))["main"](rows[:3, 1:] / 16)[1].numpy())
    """
    assert run_python(script, cwd=tmp_path) == "[0 1 2]\n"


def test_a_graph_takes_its_weights_along() -> None:
    model = packrt.Model(
        packrt.load_module(CLASSIC / "mlp.so"),
        graph_json=(CLASSIC / "mlp.graph.json").read_text(),
        weights=packrt.load_weights(CLASSIC / "mlp.params"),
    )
    first, _ = pickle.loads(pickle.dumps(model))["main"](np.load(CLASSIC / "data/mlp.data.npy"))
    np.testing.assert_allclose(first, np.load(CLASSIC / "data/mlp.out0.npy"), atol=1e-5)


def test_a_pickle_holds_what_was_loaded(tmp_path: Path) -> None:
    path = Path(shutil.copy(MODERN / "kernels.so", tmp_path))
    replaced = packrt.load_module(path, forbid_staging=True)
    Path(shutil.copy(MODERN / "c_kernel.so", tmp_path)).replace(path)
    back = pickle.loads(pickle.dumps(replaced))
    with pytest.raises(ValueError, match="staging"):
        back["add_f32"](*[placed(np.ones(2, "f4"), 4)] * 3)

    overwritten = packrt.load_module(path)
    shutil.copy(MODERN / "kernels.so", path)
    with pytest.raises(pickle.PicklingError, match="overwritten"):
        pickle.dumps(overwritten)
    assert "triple" in overwritten


def test_a_later_version_is_refused() -> None:
    module = packrt.load_module(DIGITS)
    for item in (packrt.empty(1), module, packrt.Model(module)):
        restore, (version, *fields) = item.__reduce_ex__(4)
        with pytest.raises(pickle.UnpicklingError, match=f"got version {version + 1}"):
            restore(version + 1, *fields, "a new field")


def test_stored_pickles_of_version_1_still_open() -> None:
    """These files are never written again: a new version adds its own."""

    def load(name: str) -> object:
        return pickle.loads((TESTS / f"pickles/{name}-1.pickle").read_bytes())

    tensor, *values = load("values")
    assert (tensor.dtype, tensor.numpy().tolist()) == ("int16", [[0, 1, 2], [3, 4, 5]])
    assert [repr(value) for value in values] == [
        "packrt.device('cuda:1')",
        "packrt.Shape((2, 3))",
        "packrt.dtype('bfloat16')",
    ]
    out = np.zeros(2, "f4")
    load("module")["triple"](np.ones(2, "f4"), out)
    assert out.tolist() == [3, 3]
    x, plus_one = load("model")["main"](np.ones(2, "f4"))
    assert (x.numpy().tolist(), plus_one.numpy().tolist()) == ([1, 1], [2, 2])


def test_a_relay_model_with_its_bytecode_apart():
    path = CLASSIC / "relay_vm.so"
    whole = path.read_bytes()
    bytecode = whole[whole.index((0xD225DE2F4214151D).to_bytes(8, "little")) :]
    model = packrt.Model(packrt.load_module(path), bytecode=bytecode)
    stored = (TESTS / "pickles/relay-model-1.pickle").read_bytes()
    for each in (model, pickle.loads(pickle.dumps(model)), pickle.loads(stored)):
        assert each["main"](x=np.float32([1, 2])).numpy().tolist() == [2, 4]
    with pytest.raises(ValueError, match="reading the bytecode"):
        packrt.Model(packrt.load_module(path), bytecode=bytecode[:100])

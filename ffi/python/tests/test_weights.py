"""Weights as NumPy and Hugging Face's libraries save them, and how a model takes them."""

import contextlib
import os
import pickle
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict

import packrt

from support import CLASSIC, MODERN, TESTS, placed

NAMES = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
LAYERS = {name: np.full(2, value, "f4") for name, value in zip(NAMES, [2, 3, 5, 7], strict=True)}
X = np.ones(2, "f4")
# Of all orders of the layers, only the right one gives this.
RIGHT = [32, 32]


def result(weights, library="weights_by_name"):
    model = packrt.Model(packrt.load_module(MODERN / f"{library}.so"), weights=weights)
    return model["main"](X).numpy().tolist()


def command(*words):
    program = [os.environ["PACKRT_TEST_COMMAND"], "run", *map(str, words)]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_holds_weights(save, tmp_path):
    odd = {"columns": np.arange(6).reshape(2, 3).T, "big": np.arange(3, dtype=">f8"), "one": True}
    with (tmp_path / "w.NPZ").open("wb") as file:
        save(file, **LAYERS, **odd)
    weights = packrt.load_weights(tmp_path / "w.NPZ")
    assert result(weights) == RIGHT
    for name, array in odd.items():
        np.testing.assert_array_equal(weights[name].numpy(), array)


def test_npz_holds_the_commands_arguments(tmp_path):
    library, file = MODERN / "weights_by_name.so", tmp_path / "all.npz"
    right = "0: float32[2] [32.0, 32.0]\n"
    np.savez(file, X, *LAYERS.values())
    assert command(library, file) == right
    np.savez(file, **{name.replace(".", "_"): array for name, array in LAYERS.items()}, x=X)
    assert command(library, file) == right
    np.savez(file, **LAYERS, input=X)
    assert command(library, *[f"{file}:{name}" for name in ["input", *NAMES]]) == right
    assert "FILE.npz:NAME" in command(library, file)


@pytest.mark.parametrize("shard_bytes", [8, 1000])
def test_a_hugging_face_folder(shard_bytes, tmp_path):
    state = {name: torch.from_numpy(array) for name, array in LAYERS.items()}
    save_torch_state_dict(state, tmp_path, max_shard_size=shard_bytes)
    (tmp_path / "config.json").write_text("{}")
    for path in [tmp_path, *tmp_path.glob("*.index.json")]:
        assert result(packrt.load_weights(path)) == RIGHT


def test_pytorchs_own_format_names_the_remedy(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    for path in [tmp_path, tmp_path / "pytorch_model.bin"]:
        with pytest.raises((ValueError, OSError), match=r"PyTorch.*safetensors"):
            packrt.load_weights(path)


def test_float4_and_metadata_survive_a_round_trip(tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"w": pairs}, tmp_path / "a.safetensors", {"format": "pt"})
    weights = pickle.loads(pickle.dumps(packrt.load_weights(tmp_path / "a.safetensors")))
    packrt.save_weights(tmp_path / "b.safetensors", weights)
    packrt.save_weights(tmp_path / "c.safetensors", {"w": pairs})
    with safetensors.safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    for name in "bc":
        back = safetensors.torch.load_file(tmp_path / f"{name}.safetensors")["w"]
        assert back.dtype == pairs.dtype
        assert torch.equal(back.view(torch.uint8), pairs.view(torch.uint8))


def test_an_unknown_order_is_an_error_that_says_how_to_give_it(tmp_path):
    safetensors.numpy.save_file(LAYERS, tmp_path / "w.safetensors")
    weights = packrt.load_weights(tmp_path / "w.safetensors")
    assert result(weights, "weights_listed") == RIGHT
    with pytest.raises(ValueError, match="a list of the tensors"):
        result(weights, "weights_as_tuple")
    library = packrt.load_module(MODERN / "weights_as_tuple.so")
    model = packrt.Model(library, weights=[weights[name] for name in NAMES])
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each["main"](X).tolist() == RIGHT
    with pytest.raises(TypeError, match="a mapping or a sequence of weights, got int"):
        packrt.Model(library, weights=3)


def test_a_stored_model_whose_order_was_guessed_still_opens_as_it_was() -> None:
    with pytest.warns(UserWarning, match="guessed order"):
        model = pickle.loads((TESTS / "pickles/guessed-order-model-1.pickle").read_bytes())
    assert model["main"](X).tolist() == RIGHT


EDITS: dict[str, Callable[[packrt.Tensor], Callable[[], object]]] = {
    "copy": lambda tensor: partial(tensor.copy_from, np.zeros(2, "f4")),
    "numpy": lambda tensor: partial(tensor.numpy().fill, 0),
    "numpy's dlpack": lambda tensor: partial(np.from_dlpack(tensor).fill, 0),
    "buffer": lambda tensor: partial(memoryview(tensor).__setitem__, 0, 0.0),
    "numpy, then torch": lambda tensor: torch.from_numpy(tensor.numpy()).zero_,
    "torch": lambda tensor: torch.from_dlpack(tensor).zero_,
    "kernel": lambda tensor: partial(
        packrt.load_module(MODERN / "kernels.so")["add_f32"], 0 * X, 0 * X, tensor
    ),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize("prepared_early", [True, False])
def test_an_edit_of_packrts_own_tensor_never_reaches_a_model(
    edit: str, from_file: bool, prepared_early: bool, tmp_path: Path
) -> None:
    packrt.save_weights(tmp_path / "w.params", LAYERS)
    weights = packrt.load_weights(tmp_path / "w.params")
    if not from_file:
        weights = {name: packrt.tensor(tensor) for name, tensor in weights.items()}
    early = EDITS[edit](weights[NAMES[0]]) if prepared_early else None
    model = packrt.Model(packrt.load_module(MODERN / "weights_by_name.so"), weights=weights)
    assert weights[NAMES[1]].readonly == from_file
    with contextlib.suppress(*[ValueError, TypeError] * weights[NAMES[0]].readonly):
        (early or EDITS[edit](weights[NAMES[0]]))()
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each["main"](X).tolist() == RIGHT


@pytest.mark.parametrize("offset", [0, 16])
def test_a_later_edit_never_reaches_a_model(offset):
    graph = packrt.load_weights(CLASSIC / "mlp.params")
    for library, options, weights, x in [
        (MODERN / "weights_by_name.so", {}, LAYERS, X),
        (
            CLASSIC / "mlp.so",
            {"graph_json": (CLASSIC / "mlp.graph.json").read_text()},
            graph,
            np.load(CLASSIC / "data/mlp.data.npy"),
        ),
    ]:
        arrays = {name: placed(np.asarray(array), offset) for name, array in weights.items()}
        main = packrt.Model(packrt.load_module(library), weights=arrays, **options)["main"]
        before = pickle.dumps(main(x))
        for array in arrays.values():
            array[...] = 0
        assert pickle.dumps(main(x)) == before


def test_the_stored_pickle_of_version_1_still_opens():
    weights = pickle.loads((TESTS / "pickles/weights-1.pickle").read_bytes())
    assert (result(weights), weights.metadata) == (RIGHT, {"format": "pt"})

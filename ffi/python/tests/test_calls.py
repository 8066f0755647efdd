"""Kernels, models, values and errors."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import tvm_ffi

import packrt

from conftest import Register
from support import CLASSIC, MODERN, ROOT, TESTS, LegacyProducer, Producer, placed, read_case

CPU = packrt.device("cpu")


def test_the_package_under_test_is_the_installed_wheel() -> None:
    assert ROOT / "ffi" not in Path(packrt.__file__).parents


@pytest.mark.parametrize("offset", [0, 1, 4, 16, 60])
@pytest.mark.parametrize("wrap", [np.asarray, packrt.from_dlpack, Producer, LegacyProducer])
def test_outputs_land_in_the_callers_array(
    kernels: packrt.Module, wrap: Callable[..., Any], offset: int
) -> None:
    a, out = placed(np.arange(999, dtype="f4"), offset), placed(np.zeros(999, "f4"), offset)
    staged = CPU.memory_stats()["staged"]
    assert kernels["add_f32"](wrap(a), wrap(a), wrap(out)) is None
    np.testing.assert_array_equal(out, 2 * np.arange(999))
    assert (CPU.memory_stats()["staged"] == staged) == (offset == 0)


def test_one_call_mixes_frameworks(kernels: packrt.Module) -> None:
    whole = torch.zeros(8)
    kernels["add_f32"](jnp.arange(5.0), np.ones(5, "f4"), whole[3:])
    assert whole.tolist() == [0, 0, 0, 1, 2, 3, 4, 5]
    out = np.zeros(2, ml_dtypes.bfloat16)
    kernels["add_bf16"](torch.tensor([1, 2], dtype=torch.bfloat16), jnp.ones(2, "bfloat16"), out)
    assert out.tolist() == [2, 3]


def test_a_classic_library_takes_the_same_arrays() -> None:
    a, b, want = (np.load(CLASSIC / f"data/vector_add.{name}.npy") for name in ("a", "b", "out"))
    out = torch.zeros(len(a))
    packrt.load_module(CLASSIC / "kernels.so")["vector_add"](a, b, out)
    np.testing.assert_array_equal(out, want)


def test_staging_can_be_forbidden() -> None:
    add = packrt.load_module(MODERN / "kernels.so", forbid_staging=True)["add_f32"]
    aligned, misaligned = placed(np.ones(4, "f4")), placed(np.ones(4, "f4"), 16)
    add(aligned, aligned, aligned)
    with pytest.raises(ValueError, match="argument 1.*aligned to 64"):
        add(aligned, misaligned, aligned)


def test_no_keywords_may_be_given_as_an_empty_dictionary(kernels):
    keywords = {}
    for call in kernels["is_even"], kernels["is_even"].__call__:
        assert call(10, **keywords) is True
        with pytest.raises(TypeError, match="is_even takes no keyword arguments"):
            call(n=10)


def test_scalars(kernels: packrt.Module) -> None:
    assert kernels["scale_int"](1 << 40, np.int32(-3)) == -3 << 40
    assert kernels["halve_if"](np.float32(5), np.True_) == 2.5
    assert kernels["is_even"].__call__(10) is True


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**63),
        2.5,
        "",
        "longer than seven bytes: ü\0",
        b"\0\1\0",
        (),
        (1, ("a", None)),
        {"b": 1, 2: {"c": (3.0,)}},
        packrt.Shape((2, 0)),
        packrt.dtype("float8_e5m2"),
        packrt.device("cuda:3"),
    ],
)
def test_values_keep_their_type(echo: packrt.Function, value: object) -> None:
    assert echo(value) == value
    assert type(echo(value)) is type(value)


def test_other_values(echo: packrt.Function, kernels: packrt.Module) -> None:
    assert echo([1, bytearray(b"x")]) == (1, b"x")
    assert echo(ctypes.c_void_p(48)).value == 48
    assert echo(lambda x: x + 1)(1) == 2
    assert echo(kernels)["is_even"](3) is False
    assert echo({"k": [np.arange(3)]})["k"][0].numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [0, 8, 9, 300])
def test_any_number_of_arguments(register: Register, count: int) -> None:
    assert register("test.all", lambda *args: args)(*range(count)) == tuple(range(count))


def test_objects_that_cpp_makes() -> None:
    library = packrt.load_module(MODERN / "cpp_objects.so")
    assert library["reverse_ints"]([1, 2, 3]) == (3, 2, 1)
    assert library["describe"](np.eye(2)) == {"ndim": 2}
    assert library["call_twice"](library["make_adder"](5), 1) == 11
    assert library["iota"](3).numpy().tolist() == [0, 1, 2]


def test_an_opaque_object_can_be_passed_back(echo: packrt.Function, tmp_path: Path) -> None:
    source, library = TESTS / "token.c", tmp_path / "token.so"
    headers = f"-I{Path(tvm_ffi.__file__).parent}/include"
    subprocess.run(["gcc", "-shared", "-fPIC", headers, source, "-o", library], check=True)
    tokens = packrt.load_module(library)
    token = tokens["make"]()
    assert repr(token) == "<packrt.Object ffi.Object>"
    assert tokens["is_token"](echo(token))
    assert not tokens["is_token"](tokens)


def test_bad_arguments_are_named(kernels: packrt.Module, echo: packrt.Function) -> None:
    add, a = kernels["add_f32"], np.ones(4, "f4")
    with pytest.raises(TypeError, match="add_f32: argument 2: expected an array.*got object"):
        add(a, a, object())
    with pytest.raises(TypeError, match="add_f32"):
        add(a, a)
    with pytest.raises(TypeError, match="float32"):
        add(a, a, np.ones(4))
    with pytest.raises(ValueError, match="add_f32"):
        add(a, a, np.ones(8, "f4")[::2])
    with pytest.raises(TypeError, match="keyword"):
        add(a, a, c=a)
    with pytest.raises(OverflowError, match=f"argument 0: .*int64, got {2**63}"):
        echo(2**63)
    cycle: list[object] = []
    cycle += [cycle, cycle]
    with pytest.raises(RecursionError):
        echo(cycle)


def test_runtime_errors_have_pythons_classes(kernels: packrt.Module, tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="absent.so"):
        packrt.load_module(tmp_path / "absent.so")
    with pytest.raises(KeyError, match="no function `nope`; it has add_bf16"):
        kernels["nope"]
    with pytest.raises(RuntimeError, match="not positive"):
        kernels["check_positive"](np.zeros(8, "f4"))
    with pytest.raises(MemoryError):
        packrt.empty(1 << 58)
    with pytest.raises(ValueError, match=r"0 or more, got \[2, -1\]"):
        packrt.empty((2, -1))
    with pytest.raises(ValueError, match="float99x"):
        packrt.empty(1, "float99x")
    with pytest.raises(ValueError, match="plain functions"):
        packrt.Model(kernels)


@pytest.mark.parametrize("case", ["batch0", "batch1", "batch5"])
def test_a_model_returns_tensors(case: str) -> None:
    [x], wanted = read_case(MODERN / f"cases/mlp/{case}.json")
    main = packrt.Model(packrt.load_module(MODERN / "mlp.so"), device="cpu")["main"]
    for given in (x, np.asfortranarray(x), torch.from_numpy(x), jnp.asarray(x)):
        for result, want in zip(main(given), wanted, strict=True):
            np.testing.assert_allclose(result.numpy(), want, atol=1e-5)


def test_threads_share_a_model() -> None:
    [x], [want, _] = read_case(MODERN / "cases/mlp/batch5.json")
    main = packrt.Model(packrt.load_module(MODERN / "mlp.so"))["main"]
    with ThreadPoolExecutor(4) as pool:
        for i, (result, _) in enumerate(pool.map(lambda i: main(x[i % 5 :]), range(200))):
            np.testing.assert_allclose(result, want[i % 5 :], atol=1e-5)


def test_a_relax_model_takes_weights_as_a_tuple() -> None:
    [x, _], [want] = read_case(MODERN / "cases/mlp_params/batch3.json")
    model = packrt.Model(packrt.load_module(MODERN / "mlp_params.so"))
    weights = packrt.load_weights(MODERN / "mlp_params.params")
    np.testing.assert_allclose(model["main"](x, tuple(weights.values())), want, atol=1e-5)


def test_a_graph_in_three_files() -> None:
    model = packrt.Model(
        packrt.load_module(CLASSIC / "mlp.so"),
        graph_json=(CLASSIC / "mlp.graph.json").read_text(),
        weights={**packrt.load_weights(CLASSIC / "mlp.params"), "spare": np.ones(1)},
    )
    assert (model.input_names(), model.unused_weights) == (["data"], ["spare"])
    first, _ = model["main"](np.load(CLASSIC / "data/mlp.data.npy"))
    np.testing.assert_allclose(first, np.load(CLASSIC / "data/mlp.out0.npy"), atol=1e-5)


@pytest.mark.parametrize("name", ["w.params", "w.safetensors"])
def test_weight_files(name: str, tmp_path: Path) -> None:
    packrt.save_weights(tmp_path / name, {"p_10": torch.eye(2, 3).T, "p_2": np.arange(3)})
    loaded = packrt.load_weights(tmp_path / name)
    assert [(name, tensor.numpy().tolist()) for name, tensor in loaded.items()] == [
        ("p_2", [0, 1, 2]),
        ("p_10", [[1, 0], [0, 1], [0, 0]]),
    ]
    with pytest.raises(TypeError, match="the weight `p`.*got int"):
        packrt.save_weights(tmp_path / name, {"p": 1})


def test_minilm() -> None:
    folder = Path(os.environ["PACKRT_MODELS"])
    main = packrt.Model(packrt.load_module(folder / "minilm.so"))["main"]
    for case, wrap in {"one": np.asarray, "three": torch.from_numpy}.items():
        inputs, [want] = read_case(folder / f"cases/minilm/{case}.json")
        np.testing.assert_allclose(main(*map(wrap, inputs)), want, atol=1e-4)


def test_memory_statistics() -> None:
    CPU.trim_memory()
    before = CPU.memory_stats()
    tensor = packrt.empty(1 << 20, np.uint8)
    assert CPU.memory_stats()["in_use"] == before["in_use"] + (1 << 20)
    del tensor
    assert CPU.memory_stats()["pooled"] >= 1 << 20
    CPU.set_pool_limit(0)
    assert CPU.memory_stats()["pooled"] == 0
    CPU.set_pool_limit(before["pool_limit"])


def test_devices() -> None:
    assert packrt.device("cuda", 1) == packrt.device("cuda:1") != CPU
    assert (CPU.type, CPU.index, CPU.exists()) == ("cpu", 0, True)
    assert CPU in set(packrt.devices())
    assert not packrt.device("cuda:99").exists()
    with pytest.raises(RuntimeError, match="cuda"):
        packrt.empty(1, device="cuda:99")
    with pytest.raises(ValueError, match="tpu"):
        packrt.device("tpu")


def test_reprs_and_docstrings(kernels: packrt.Module) -> None:
    model = packrt.Model(packrt.load_module(MODERN / "mlp.so"))
    assert repr(model) == "<packrt.Model on cpu: main>"
    assert repr(model["main"]) == "<packrt.Function main>"
    assert repr(kernels).startswith("<packrt.Module library: add_bf16, add_f16, ")
    assert repr(packrt.tensor(np.arange(2))) == "<packrt.Tensor (2,) int64 on cpu: [0, 1]>"
    assert eval(repr(CPU)) == CPU
    for name in set(packrt.__all__) - {"__version__"}:
        item = getattr(packrt, name)
        members = vars(item).items() if isinstance(item, type) else []
        assert item.__doc__, name
        assert all(getattr(item, key).__doc__ for key, _ in members if key[0] != "_"), name


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
def test_one_element_is_a_number(dtype: str) -> None:
    array = np.array([55]).astype(dtype)
    tensor, number = packrt.tensor(array), array.item()
    assert (tensor.item(), int(tensor), float(tensor)) == (number, number, number)
    assert tensor == number
    assert tensor != 7
    assert tensor in {tensor}
    assert tensor
    assert not packrt.tensor(np.zeros((), dtype))
    with pytest.raises(ValueError, match=r"one element, got the shape \[2\]"):
        int(packrt.tensor(np.zeros(2, dtype)))

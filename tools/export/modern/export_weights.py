"""One set of tensors in every weight format, and a model that takes its weights as a tuple.

Writes weights/mixed.params, mixed.safetensors, cache-raw/ and cache-bf16/, with each tensor as
weights/expected/<name>.npy (bfloat16 as uint16). The float32 tensors lose precision in
cache-bf16/, so what TVM reads back from it is in weights/expected-bf16/.
Also writes mlp_params.so and mlp_params.params.
"""

import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import tvm
from tvm import relax, te
from tvm.contrib import tvmjs

from common import OUT, cpu_target, export, load_vm, record, to_tvm

WEIGHTS = OUT / "weights"
SHARD_BYTES = 256


def mixed_tensors() -> dict[str, np.ndarray]:
    """The odd sizes leave most of the cache's records unaligned."""
    rng = np.random.default_rng(0)
    return {
        "bytes": rng.integers(-128, 128, 7, "i1"),
        "param_0": rng.standard_normal((5, 7), "f4"),
        "param_1": rng.standard_normal(9, "f4"),
        "param_2": rng.standard_normal((2, 3, 4), "f4"),
        "half": rng.standard_normal((3, 5)).astype("f2"),
        "brain": rng.standard_normal(11).astype(ml_dtypes.bfloat16),
        "mask": np.array([True, False, True]),
        "empty": np.zeros((0, 3), "i4"),  # TVM cannot read back an empty float32 as bf16
        "scalar": np.array(2.5, "f8"),
        "layer.ids": rng.integers(-(1 << 40), 1 << 40, (2, 4), "i8"),
        "packed": rng.integers(0, 1 << 32, 6, "u4"),
    }


def save_npy(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in tensors.items():
        np.save(folder / f"{name}.npy", array.view("u2") if array.dtype == "bfloat16" else array)


def write_cache(name: str, encoding: str, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Write a tensor cache and return what TVM's C++ runtime reads from it."""
    folder = WEIGHTS / name
    tvmjs.dump_tensor_cache(
        tensors, str(folder), encoding, shard_cap_mb=SHARD_BYTES / 2**20, show_progress=False
    )
    assert len(list(folder.glob("*.bin"))) >= 2
    tvm.get_global_func("vm.builtin.tensor_cache.clear")()
    tvm.get_global_func("vm.builtin.tensor_cache.load")(
        str(folder), tvm.cpu().dlpack_device_type(), 0
    )
    return {key: tvm.get_global_func("vm.builtin.tensor_cache.get")(key).numpy() for key in tensors}


def export_formats() -> None:
    tensors = mixed_tensors()
    save_npy(WEIGHTS / "expected", tensors)
    named = {name: to_tvm(array) for name, array in tensors.items()}
    tvm.runtime.save_param_dict_to_file(named, str(WEIGHTS / "mixed.params"))
    # save_file would make the file readable by its owner only.
    (WEIGHTS / "mixed.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "np"}))

    raw = write_cache("cache-raw", "raw", tensors)
    rounded = write_cache("cache-bf16", "f32-to-bf16", tensors)
    floats = {n: a.astype("bfloat16").astype("f4") for n, a in tensors.items() if a.dtype == "f4"}
    for name, array in tensors.items():
        assert raw[name].tobytes() == array.tobytes()
        assert rounded[name].tobytes() == floats.get(name, array).tobytes()
    save_npy(WEIGHTS / "expected-bf16", floats)


def export_mlp() -> None:
    """Twelve weights, so that sorting their names as text (p_10 before p_2) gives a wrong order."""
    rng = np.random.default_rng(1)
    layers = [
        (rng.standard_normal(shape, "f4") / 2, rng.standard_normal(shape[1], "f4"))
        for shape in itertools.pairwise([16, 8, 8, 8, 8, 8, 4])
    ]
    weights = [array for layer in layers for array in layer]
    x = relax.Var("x", relax.TensorType((te.var("n", "int64"), 16), "float32"))
    types = [relax.TensorType(array.shape, "float32") for array in weights]
    params = relax.Var("params", relax.TupleType(types))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, params]):
        with builder.dataflow():
            y = x
            for i in range(0, len(weights), 2):
                y = relax.op.matmul(relax.op.nn.relu(y) if i else y, params[i]) + params[i + 1]
            result = builder.emit_output(y)
        builder.emit_func_output(result)
    export(relax.build(builder.get(), cpu_target()), "mlp_params")
    named = {f"p_{i}": to_tvm(array) for i, array in enumerate(weights)}
    tvm.runtime.save_param_dict_to_file(named, str(OUT / "mlp_params.params"))

    batch = rng.standard_normal((3, 16), "f4")
    want: np.ndarray = batch
    for i, (matrix, bias) in enumerate(layers):
        want = (np.maximum(want, 0) if i else want) @ matrix + bias
    got = load_vm("mlp_params")["main"](to_tvm(batch), list(named.values())).numpy()
    np.testing.assert_allclose(got, want, atol=1e-5)
    record("mlp_params", "batch3", "main", [batch, "<params>"], [got])


if __name__ == "__main__":
    export_formats()
    export_mlp()

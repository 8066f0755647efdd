"""Models that are particular about their arguments: in-place state, two devices, named weights.

Writes in_place.so, in_place_opencl.so, two_devices.so, weights_{by_name,as_tuple,listed}.so,
and weights/packed_uint1.params.
"""

import ctypes
import json
from typing import Any

import numpy as np
import tvm
from tvm import relax, te
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from common import OUT, cpu_target, export, load_vm, run_vm

# Sorting these names puts each bias before its weight.
WEIGHTS = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
PAIR = relax.TensorType((2,), "float32")


@I.ir_module
class OnCpu:
    @T.prim_func(s_tir=True, private=True)
    def bump(state: T.Buffer((4,), "float32")) -> None:
        for i in range(4):
            state[i] = state[i] + T.float32(1)

    @R.function
    def main(state: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
        return R.call_tir_inplace(OnCpu.bump, (state,), [0], R.Tensor((4,), "float32"))


@I.ir_module
class OnGpu:
    @T.prim_func(s_tir=True, private=True)
    def bump(state: T.Buffer((4,), "float32")) -> None:
        T.func_attr({"tirx.is_scheduled": True})
        for i in T.thread_binding(4, "threadIdx.x"):
            state[i] = state[i] + T.float32(1)

    @R.function
    def main(state: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
        return R.call_tir_inplace(OnGpu.bump, (state,), [0], R.Tensor((4,), "float32"))


@I.ir_module
class TwoDevices:
    I.module_global_infos({"vdevice": [I.vdevice("opencl", 0), I.vdevice("llvm")]})

    @R.function
    def main(
        host: R.Tensor((4,), "float32", "llvm"), gpu: R.Tensor((4,), "float32", "opencl")
    ) -> R.Tensor((4,), "float32", "opencl"):
        return R.multiply(R.to_vdevice(R.add(host, host), "opencl"), gpu)


def export_in_place() -> None:
    """The CPU's library also has `twice`, for tensors with any three extents."""
    builder = relax.BlockBuilder(OnCpu)
    x = relax.Var("x", relax.TensorType([te.var(name, "int64") for name in "abc"], "float32"))
    with builder.function("twice", [x]):
        builder.emit_func_output(builder.emit(x + x))
    export(relax.build(builder.get(), cpu_target()), "in_place")
    for shape in [(0, 2, 3), (2, 0, 3), (2, 3, 0), (2, 1, 3)]:
        case = "x".join(map(str, shape))
        run_vm(load_vm("in_place"), "in_place", case, "twice", np.ones(shape, "f4"))
    export(relax.build(OnGpu, tvm.target.Target("opencl", host=cpu_target())), "in_place_opencl")


def export_two_devices() -> None:
    module = relax.transform.LegalizeOps()(relax.transform.RealizeVDevice()(TwoDevices))
    export(relax.build(tvm.s_tir.transform.DefaultGPUSchedule()(module)), "two_devices")


def two_layers(parameters: list[relax.Var], weights: Any) -> relax.BlockBuilder:
    """The weights all have one shape, so a wrong order passes every check."""
    x, builder = relax.Var("x", PAIR), relax.BlockBuilder()
    with builder.function("main", [x, *parameters]):
        hidden = builder.emit(x * weights[0] + weights[1])
        builder.emit_func_output(builder.emit(hidden * weights[2] + weights[3]))
    return builder


def export_named_weights() -> None:
    each = [relax.Var(name.replace(".", "_"), PAIR) for name in WEIGHTS]
    export(relax.build(two_layers(each, each).get(), cpu_target()), "weights_by_name")
    packed = relax.Var("params", relax.TupleType([PAIR] * len(WEIGHTS)))
    export(relax.build(two_layers([packed], packed).get(), cpu_target()), "weights_as_tuple")
    builder = two_layers([packed], packed)
    with builder.function("_metadata", []):
        listing = {"params": [{"name": name} for name in WEIGHTS]}
        builder.emit_func_output(tvm.ir.StringImm(json.dumps(listing)))
    export(relax.build(builder.get(), cpu_target()), "weights_listed")


def export_packed_bits() -> None:
    bits = tvm.runtime.empty((16,), "uint1")
    # The file states a byte for each element, and the block is padded past that.
    ctypes.memmove(bits.data_ptr(), b"\xa5\x01" + bytes(14), 16)
    (OUT / "weights").mkdir(exist_ok=True)
    tvm.runtime.save_param_dict_to_file({"w": bits}, str(OUT / "weights/packed_uint1.params"))


if __name__ == "__main__":
    export_in_place()
    export_two_devices()
    export_named_weights()
    export_packed_bits()

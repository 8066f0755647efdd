"""Export host stubs with an embedded device module; no GPU or vendor SDK is needed."""

from __future__ import annotations

import tvm
from tvm import relay, te

from common import HOST, out_dir
from export_kernels import lower, merge
from export_models import Builder, mlp, to_module

BLOCK = 64
TARGETS = {
    "opencl": "opencl",
    "cuda": "nvptx -mcpu=sm_70",  # PTX straight from LLVM
    "metal": "metal",
    "webgpu": "webgpu",
}


def bind_threads(schedule: te.Schedule, tensor: te.Tensor) -> None:
    blocks, threads = schedule[tensor].split(tensor.op.axis[0], factor=BLOCK)
    schedule[tensor].bind(blocks, te.thread_axis("blockIdx.x"))
    schedule[tensor].bind(threads, te.thread_axis("threadIdx.x"))


def elementwise(
    name: str, result: te.Tensor, args: list[object], *temps: te.Tensor
) -> tvm.IRModule:
    schedule = te.create_schedule(result.op)
    for tensor in (*temps, result):
        bind_threads(schedule, tensor)
    return lower(name, schedule, [*args, result])


def device_kernels() -> tvm.IRModule:
    """Same signatures and expected data as the CPU kernels of these names."""
    n = te.var("n")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    scale, shift = te.var("scale", "float32"), te.var("shift", "int32")
    total = te.compute((n,), lambda i: a[i] + b[i], name="out")
    scaled = te.compute((n,), lambda i: a[i] * scale + shift.astype("float32"), name="out")
    square = te.compute((n,), lambda i: a[i] * a[i], name="square")
    mirrored = te.compute((n,), lambda i: square[i] + square[n - 1 - i], name="out")
    return merge(
        [
            elementwise("vector_add", total, [a, b]),
            elementwise("scale_shift", scaled, [a, scale, shift]),
            elementwise("mirror_workspace", mirrored, [a], square),
        ]
    )


def fused_by_llvm(call: tvm.tir.Call) -> tvm.tir.PrimExpr:
    count = tvm.tir.const(len(call.args), "uint32")
    return tvm.tir.call_llvm_pure_intrin(call.dtype, "llvm.fma", count, *call.args)


def main() -> None:
    out = out_dir()
    # NVIDIA's libdevice is not at hand, and a driver refuses PTX that still calls into it.
    tvm.register_func("tvm_callback_libdevice_path", lambda arch: "", override=True)
    tvm.ir.register_intrin_lowering("tir.fma", "nvptx", f=fused_by_llvm, level=99)
    for name, target in TARGETS.items():
        module = tvm.build(device_kernels(), target=tvm.target.Target(target, host=HOST))
        module.export_library(str(out / f"kernels_{name}.so"))
        if name == "cuda":  # also the separate-file form: .ptx plus .tvm_meta.json
            module.imported_modules[0].save(str(out / "kernels_cuda.ptx"))

    builder = Builder()
    network = to_module(mlp(builder, relay.var("data", shape=(2, 8, 8))))
    with tvm.transform.PassContext(opt_level=3):
        target = tvm.target.Target("opencl", host=HOST)
        factory = relay.build(network, target=target, params=builder.params)
    factory.export_library(str(out / "mlp_opencl_factory.so"))


if __name__ == "__main__":
    main()

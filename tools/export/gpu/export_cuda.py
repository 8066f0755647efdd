"""Libraries that use what only CUDA has -> OUT/cuda-only/. Their kernels are CUDA source.

numbers.so    `float16` and `bfloat16`: out = a * b + a. `row_max`: starts from -inf.
cublas.so     `cublas`: out = transpose(a) b for float32[3, 2] and [3, 1], by cuBLAS.
graph.so      Relax `main(x, w)`: relu(relu(relu(x w) w) w) w, the middle as a CUDA graph. The
              weight `w` is a static input, and the rows of `x` are symbolic.
tiles.so      `tiles`: out = x + 1 for float32[32, 16], read through a tensor map.
ranks.so      `ranks`: int32[4, 32] of each block's place in its cluster, with a required block.
"""

import os
import sys
from pathlib import Path

import tvm
from tvm import relax, te
from tvm.contrib import cublas
from tvm.s_tir import dlight
from tvm.script import tirx as T
from tvm.target import Target

from export_gpu import one_thread_per_element, save


def multiply_add(dtype: str) -> tvm.IRModule:
    n = te.var("n", dtype="int32")
    a, b = te.placeholder((n,), dtype, "a"), te.placeholder((n,), dtype, "b")
    out = te.compute((n,), lambda i: a[i] * b[i] + a[i], name="out")
    return one_thread_per_element(dtype, [a, b, out], "out")


def row_max() -> tvm.IRModule:
    x, lowest = te.placeholder((3, 2), name="x"), tvm.tirx.const(float("-inf"), "float32")
    out = te.compute((3,), lambda i: te.max(te.max(lowest, x[i, 0]), x[i, 1]), name="out")
    return one_thread_per_element("row_max", [x, out], "out")


def product() -> tvm.IRModule:
    a, b = te.placeholder((3, 2), name="a"), te.placeholder((3, 1), name="b")
    function = te.create_prim_func([a, b, cublas.matmul(a, b, transa=True, dtype="float32")])
    return tvm.IRModule({"cublas": function.with_attr("global_symbol", "cublas")})


def graph(target: Target) -> tvm.IRModule:
    builder, rows = relax.BlockBuilder(), tvm.tirx.Var("rows", "int64")
    x = relax.Var("x", relax.TensorType((rows, 8), "float32"))
    w = relax.Var("w", relax.TensorType((8, 8), "float32"))
    attributes = {
        "num_input": 1,
        "tir_var_upper_bound": {"rows": 16},
        "relax.memory_plan_dynamic_func_output": True,
        "relax.rewrite_cuda_graph.capture_symbolic_vars": ["rows"],
    }
    with builder.function("main", [x, w], attributes):
        with builder.dataflow():
            hidden = x
            for _ in range(3):
                hidden = relax.op.nn.relu(relax.op.matmul(hidden, w))
            out = builder.emit_output(relax.op.matmul(hidden, w))
        builder.emit_func_output(out)
    with target:
        fused = relax.get_pipeline("zero")(builder.get())
        return dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(fused)


LOAD_TILE = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


@T.prim_func
def tiles(x: T.Buffer((32, 16), "float32"), out: T.Buffer((32, 16), "float32")):  # type: ignore
    layout: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    T.call_packed(
        "runtime.cuTensorMapEncodeTiled", layout, "float32", 2, x.data,
        16, 32, 64, 16, 8, 1, 1, 0, 0, 0, 0,
    )  # fmt: skip
    T.device_entry()
    for block in T.thread_binding(4, thread="blockIdx.x"):
        for thread in T.thread_binding(128, thread="threadIdx.x"):
            arrived = T.shared_scalar("uint64")
            tile = T.alloc_buffer((8, 16), "float32", scope="shared", align=128)
            if thread == 0:
                T.ptx.mbarrier.init.shared.b64(T.address_of(arrived), T.uint32(1))
                T.ptx.fence.proxy.async_.shared__cta()
                T.ptx.mbarrier.arrive.expect_tx.shared.b64(T.address_of(arrived), T.uint32(512))
                T.ptx[LOAD_TILE](
                    tile.data, T.address_of(layout), 0, block * 8, T.address_of(arrived)
                )
            T.cuda.cta_sync()
            T.cuda.mbarrier_wait(T.address_of(arrived), 0)
            out[block * 8 + thread // 16, thread % 16] = tile[thread // 16, thread % 16] + 1.0


@T.prim_func
def ranks(out: T.Buffer((4, 32), "int32")):  # type: ignore
    T.device_entry()
    T.attr({"tirx.required_block_size": 1})
    rank = T.cta_id_in_cluster([2])
    block = T.cta_id([4])
    thread = T.thread_id([32])
    out[block, thread] = rank * 100 + thread


def main() -> None:
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    out = Path(sys.argv[1], "cuda-only")
    out.mkdir(exist_ok=True)
    ampere, hopper = (Target({"kind": "cuda", "arch": it}, "llvm") for it in ("sm_80", "sm_90a"))
    parts = {name: multiply_add(name)["main"] for name in ("float16", "bfloat16")}
    numbers = tvm.IRModule({**parts, "row_max": row_max()["main"]})
    save(tvm.compile(numbers, ampere), out / "numbers.so")
    save(tvm.compile(product(), ampere), out / "cublas.so")
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        save(tvm.compile(graph(ampere), ampere), out / "graph.so")
    for name, kernel in (("tiles", tiles), ("ranks", ranks)):
        built = tvm.compile(tvm.IRModule({name: kernel}), hopper, tir_pipeline="tirx")
        save(built, out / f"{name}.so")


if __name__ == "__main__":
    main()

"""Export small GPU fixtures with the apache-tvm 0.27 wheel. No GPU is needed.

Writes OUT/<flavour>/<case>.so, and OUT/data/<case>.in<i>.npy and <case>.out.npy.
A kernel case exports one function, named after the case, that takes its inputs in
order (a 0-d input is passed as a scalar) and then the output tensor. The `mlp` case
is a Relax VM executable whose `main` returns the output.

Flavours and what they need besides the wheel and a C++ compiler:
  opencl, metal, cuda   nothing; the device module holds source text
  cuda-ptx              --nvrtc (the library) and --cuda-include (libcu++ headers)
  rocm-CHIP             ld.lld on PATH, and ROCM_PATH holding amdgcn/bitcode
  vulkan                naga on PATH. The wheel has no SPIR-V generator, so the host
                        code is TVM's but the shaders are TVM's WGSL put through naga.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
import tvm_ffi.cpp
from numpy.typing import NDArray
from tvm import relax, te
from tvm.s_tir import Schedule, dlight
from tvm.target import Target

Array = NDArray[np.float32]
Codegen = Callable[[tvm.IRModule, Target], tvm_ffi.Module]

# MI200, MI300, Radeon RX 7900 and Radeon RX 9070. A code object runs on one chip only.
AMD_CHIPS = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
TARGETS: dict[str, dict[str, str]] = {
    "opencl": {"kind": "opencl"},
    "metal": {"kind": "metal"},
    "cuda": {"kind": "cuda", "arch": "sm_80"},
    "cuda-ptx": {"kind": "cuda", "arch": "sm_80"},
    **{f"rocm-{chip}": {"kind": "rocm", "mcpu": chip} for chip in AMD_CHIPS},
    "vulkan": {"kind": "vulkan"},
}
THREADS = 64
TILE = 16
MAX_PUSH_SCALARS = 16  # 128 bytes of push constants, 8 bytes for each scalar


# --- Cases -------------------------------------------------------------------------


@dataclass(frozen=True)
class Case:
    name: str
    module: Callable[[Target], tvm.IRModule]
    inputs: Sequence[Array]
    expected: Array


def new_schedule(name: str, params: Sequence[object]) -> Schedule:
    return Schedule(te.create_prim_func(list(params)).with_attr("global_symbol", name))


def one_thread_per_element(name: str, params: Sequence[object], *stages: str) -> tvm.IRModule:
    sch = new_schedule(name, params)
    for stage in stages:
        (loop,) = sch.get_loops(sch.get_sblock(stage))
        block, thread = sch.split(loop, [None, THREADS])
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
    return sch.mod


def vadd(_: Target) -> tvm.IRModule:
    n = te.var("n", dtype="int64")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    out = te.compute((n,), lambda i: a[i] + b[i], name="out")
    return one_thread_per_element("vadd", [a, b, out], "out")


def scale(_: Target) -> tvm.IRModule:
    """A float32 scalar and an int32 length: both are narrowed from 64 bits."""
    n, factor = te.var("n", dtype="int32"), te.var("factor", dtype="float32")
    x = te.placeholder((n,), name="x")
    out = te.compute((n,), lambda i: x[i] * factor, name="out")
    return one_thread_per_element("scale", [x, factor, out], "out")


def polynomial(_: Target) -> tvm.IRModule:
    """Too many scalars for Vulkan's push constants."""
    terms = [te.var(f"c{i}", dtype="float32") for i in range(MAX_PUSH_SCALARS + 1)]
    x = te.placeholder((100,), name="x")
    out = te.compute(
        x.shape, lambda i: functools.reduce(lambda acc, c: acc * x[i] + c, terms), name="out"
    )
    return one_thread_per_element("polynomial", [x, *terms, out], "out")


def two_stage(_: Target) -> tvm.IRModule:
    """Two launches joined by a temporary that the host code takes from the workspace."""
    n = te.var("n", dtype="int64")
    x = te.placeholder((n,), name="x")
    tmp = te.compute((n,), lambda i: te.exp(x[i]), name="tmp")
    out = te.compute((n,), lambda i: tmp[i] + tmp[n - 1 - i], name="out")
    return one_thread_per_element("two_stage", [x, out], "tmp", "out")


def matmul(_: Target) -> tvm.IRModule:
    """A 2-D launch that stages tiles in shared memory, so it needs working barriers."""
    a, b = te.placeholder((32, 64), name="a"), te.placeholder((64, 48), name="b")
    k = te.reduce_axis((0, 64), name="k")
    out = te.compute((32, 48), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="out")
    sch = new_schedule("matmul", [a, b, out])
    body = sch.get_sblock("out")
    rows, cols, depth = (sch.split(loop, [None, TILE]) for loop in sch.get_loops(body))
    sch.reorder(rows[0], cols[0], rows[1], cols[1], *depth)
    for (block, thread), axis in ((rows, "y"), (cols, "x")):
        sch.bind(block, f"blockIdx.{axis}")
        sch.bind(thread, f"threadIdx.{axis}")
    for operand in range(2):
        tile = sch.cache_read(body, operand, "shared")
        sch.compute_at(tile, depth[0])
        for loop, axis in zip(sch.get_loops(tile)[-2:], "yx", strict=True):
            sch.bind(loop, f"threadIdx.{axis}")
    return sch.mod


def mlp(w1: Array, w2: Array, target: Target) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((4, w1.shape[0]), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(w1)))
            out = builder.emit_output(relax.op.matmul(hidden, relax.const(w2)))
        builder.emit_func_output(out)
    # The Matmul rule crashes this wheel on Metal, and it binds blockIdx.z, which the
    # WGSL route to Vulkan cannot express.
    rules = [] if target.kind.name in ("metal", "vulkan") else [dlight.gpu.Matmul()]
    with target:
        fused = relax.get_pipeline("zero")(builder.get())
        return dlight.ApplyDefaultSchedule(*rules, dlight.gpu.Fallback())(fused)


def make_cases() -> list[Case]:
    rng = np.random.default_rng(0)

    def rand(*shape: int) -> Array:
        return np.asarray(rng.uniform(-1, 1, shape), dtype=np.float32)

    u, v, factor, points = rand(1000), rand(1000), rand(), rand(100)
    terms = [rand() for _ in range(MAX_PUSH_SCALARS + 1)]
    a, b = rand(32, 64), rand(64, 48)
    x, w1, w2 = rand(4, 32), rand(32, 64), rand(64, 10)
    return [
        Case("vadd", vadd, [u, v], u + v),
        Case("scale", scale, [u, factor], u * factor),
        Case("polynomial", polynomial, [points, *terms], np.polyval(terms, points)),
        Case("two_stage", two_stage, [u], np.exp(u) + np.exp(u)[::-1]),
        Case("matmul", matmul, [a, b], a @ b),
        Case("mlp", functools.partial(mlp, w1, w2), [x], np.maximum(x @ w1, 0) @ w2),
    ]


# --- Device modules that the wheel cannot make by itself ---------------------------

CARRIER_SOURCE = """
#include <tvm/ffi/extra/module.h>
namespace ffi = tvm::ffi;
struct Carrier : ffi::ModuleObj {
  Carrier(std::string name, ffi::Bytes payload) : name(name), payload(payload) {}
  const char* kind() const final { return name.c_str(); }
  int GetPropertyMask() const final { return ffi::Module::kBinarySerializable; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String&) final { return std::nullopt; }
  ffi::Bytes SaveToBytes() const final { return payload; }
  std::string name;
  ffi::Bytes payload;
};
ffi::Module carry(std::string name, ffi::Bytes payload) {
  return ffi::Module(ffi::make_object<Carrier>(name, payload));
}
"""


@functools.cache
def carrier() -> tvm_ffi.Module:
    """A library whose `carry(kind, bytes)` makes a module that saves as those bytes."""
    return tvm_ffi.cpp.load_inline("carrier", cpp_sources=CARRIER_SOURCE, functions="carry")


def blob(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def sequence(items: Sequence[bytes]) -> bytes:
    return struct.pack("<Q", len(items)) + b"".join(items)


def symbol(kernel: tvm.tirx.PrimFunc) -> str:
    return str(kernel.attrs["global_symbol"])


def function_table(mod: tvm.IRModule) -> bytes:
    def arg_type(param: tvm.tirx.Var) -> bytes:
        if isinstance(param.ty, tvm.ir.PointerType):
            return struct.pack("<BBH", 3, 64, 1)
        dtype = param.ty.dtype
        return struct.pack("<BBH", dtype.type_code, dtype.bits, dtype.lanes)

    def entry(kernel: tvm.tirx.PrimFunc) -> bytes:
        name = blob(symbol(kernel).encode())
        types = sequence([arg_type(param) for param in kernel.params])
        tags = sequence([blob(tag.encode()) for tag in kernel.attrs["tirx.kernel_launch_params"]])
        return name + name + types + tags + sequence([bytes(4)] * len(kernel.params))

    return sequence([entry(kernel) for kernel in mod.functions.values()])


def to_vulkan_interface(wgsl: str) -> tuple[str, bool]:
    """Give a WebGPU kernel TVM's Vulkan scalar layout; also say if it uses a UBO."""
    block = re.search(r"struct PODArgs \{(.*?)\}\s*(@group[^;]*;)", wgsl, re.DOTALL)
    if block is None:
        raise ValueError("no scalar block in the generated WGSL")
    scalars = [f.strip() for f in block[1].split(",") if "packGridDimX" not in f]
    use_ubo = len(scalars) > MAX_PUSH_SCALARS
    declaration = ""
    if scalars:
        fields = ", ".join(f"@size(8) {field}" for field in scalars)
        variable = block[2] if use_ubo else "var<immediate> podArgs : PODArgs;"
        declaration = f"struct PODArgs {{ {fields} }}\n{variable}"
    # Without its SPIR-V generator TVM lowers math to C names; WGSL drops the suffix.
    body = re.sub(r"\b(exp|log|sqrt|tanh|pow)f\(", r"\1(", wgsl.replace(block[0], declaration))
    lines = body.splitlines()
    return "\n".join(line for line in lines if "packGridDimX" not in line), use_ubo


def drop_fixed_array_strides(binary: bytes) -> bytes:
    """naga gives workgroup arrays a stride, which current validation layers reject."""
    op_type_array, op_decorate, array_stride = 28, 71, 6
    words = np.frombuffer(binary, "<u4")
    header, rest = words[:5], words[5:]
    instructions = []
    while len(rest):
        instruction, rest = np.split(rest, [rest[0] >> 16])
        instructions.append((instruction[0] & 0xFFFF, instruction))
    fixed = {ins[1] for op, ins in instructions if op == op_type_array}
    kept = [
        ins
        for op, ins in instructions
        if not (op == op_decorate and ins[1] in fixed and ins[2] == array_stride)
    ]
    return np.concatenate([header, *kept]).tobytes()


def vulkan_codegen(mod: tvm.IRModule, _: Target) -> tvm_ffi.Module:
    mod = tvm.tirx.transform.ForceNarrowIndexToInt32()(mod)
    shaders = []
    for var, kernel in mod.functions.items():
        web = tvm.get_global_func("target.build.webgpu")(
            tvm.IRModule({var: kernel}), Target("webgpu")
        )
        wgsl, use_ubo = to_vulkan_interface(web.inspect_source())
        with tempfile.TemporaryDirectory() as folder:
            source, binary = Path(folder, "k.wgsl"), Path(folder, "k.spv")
            source.write_text(wgsl)
            subprocess.run(["naga", source, binary], check=True)
            words = drop_fixed_array_strides(binary.read_bytes())
        shader = struct.pack("<IQ", use_ubo, len(words) // 4) + words
        shaders.append(blob(symbol(kernel).encode()) + blob(shader))
    return carrier().carry("vulkan", blob(b"vulkan") + function_table(mod) + sequence(shaders))


def compile_ptx(source: str, library: Path, includes: Sequence[Path]) -> bytes:
    nvrtc = ctypes.CDLL(str(library))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(size_of: str, getter: str) -> bytes:
        nvrtc[size_of](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[getter](program, text)
        return text.value

    flags = ["--gpu-architecture=compute_80", "-default-device", *(f"-I{p}" for p in includes)]
    argv = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), argv) != 0:
            raise RuntimeError(fetch("nvrtcGetProgramLogSize", "nvrtcGetProgramLog").decode())
        return fetch("nvrtcGetPTXSize", "nvrtcGetPTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def ptx_codegen(library: Path, includes: Sequence[Path]) -> Codegen:
    to_source = tvm.get_global_func("target.build.cuda")

    def codegen(mod: tvm.IRModule, target: Target) -> tvm_ffi.Module:
        ptx = compile_ptx(to_source(mod, target).inspect_source(), library, includes)
        return carrier().carry("cuda", blob(b"ptx") + function_table(mod) + blob(ptx))

    return codegen


@contextmanager
def using_codegen(kind: str, codegen: Codegen | None) -> Iterator[None]:
    name = f"target.build.{kind}"
    previous = tvm.get_global_func(name, allow_missing=True)
    if codegen is not None:
        tvm_ffi.register_global_func(name, codegen, override=True)
    try:
        yield
    finally:
        if previous is not None:
            tvm_ffi.register_global_func(name, previous, override=True)


# --- Entry point -------------------------------------------------------------------


def save(built: tvm.runtime.Executable, path: Path) -> None:
    """Leaves out the padding between segments, which is half of so small a library."""
    built.export_library(str(path), options=["-Wl,-z,noseparate-code"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("flavours", nargs="+", choices=TARGETS)
    parser.add_argument("--nvrtc", type=Path)
    parser.add_argument("--cuda-include", type=Path, action="append", default=[])
    args = parser.parse_args()
    if "cuda-ptx" in args.flavours and args.nvrtc is None:
        parser.error("cuda-ptx needs --nvrtc")
    # Give the same artifacts on a machine that does have a GPU.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"

    cases = make_cases()
    data = args.out / "data"
    data.mkdir(parents=True, exist_ok=True)
    for case in cases:
        for index, value in enumerate(case.inputs):
            np.save(data / f"{case.name}.in{index}.npy", value)
        np.save(data / f"{case.name}.out.npy", case.expected)

    for flavour in args.flavours:
        target = Target(TARGETS[flavour], host="llvm")
        codegen: Codegen | None = None
        if flavour == "vulkan":
            codegen = vulkan_codegen
        elif flavour == "cuda-ptx":
            codegen = ptx_codegen(args.nvrtc, args.cuda_include)
        (args.out / flavour).mkdir(exist_ok=True)
        with using_codegen(target.kind.name, codegen):
            for case in cases:
                path = args.out / flavour / f"{case.name}.so"
                save(tvm.compile(case.module(target), target=target), path)
                print(path)


if __name__ == "__main__":
    main()

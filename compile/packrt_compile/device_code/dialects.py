"""How the four dialects of C differ."""

from dataclasses import dataclass, field, replace
from importlib.resources import files

_TYPES = {"bool": "bool", "int16": "short", "int32": "int", "float32": "float"}
_TYPES |= {"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned"}


@dataclass(frozen=True)
class Dialect:
    """The texts are templates. Those of operations get their operands, and the result's `type`."""

    types: dict[str, str]
    head: str  # gets `name`, `threads`, `resident` and `parameters`
    positions: dict[str, str]
    barrier: str
    operations: dict[str, str]
    # What qualifies a pointer into each space, and an array in it.
    pointers: dict[str, str] = field(default_factory=dict)
    shared: str = "__shared__"
    restrict: str = ""
    vector: str = "make_uint{}"
    float_suffix: str = ""  # of the functions that take a float
    # Text for the top of a kernel's source, by the word that calls for it.
    preludes: dict[str, str] = field(default_factory=dict)
    has_slots: bool = False  # whether numbers come in a struct, with eight bytes for each


def _header(name: str, word: str) -> dict[str, str]:
    return {word: (files(__package__) / name).read_text()}


_CUDA = Dialect(
    types=_TYPES
    | {"int8": "signed char", "int64": "long long", "uint64": "unsigned long long"}
    | {"float64": "double"},
    # Without the second bound, the assembler spills a few registers if another block then fits.
    head='extern "C" __global__ void __launch_bounds__({threads}, {resident}) {name}({parameters})',
    positions={tag: tag for tag in ("blockIdx.x", "blockIdx.y", "threadIdx.x")},
    barrier="__syncthreads()",
    operations={
        "reinterpret": "packrt_bits<{type}>({0})",
        "quick_div": "__fdividef({0}, {1})",
        "shuffle": "__shfl_xor_sync(~0u, {0}, {1})",
        "from_half": "packrt_from_half({0})",
        "to_half": "packrt_to_half({0})",
    },
    # No pointer is restricted, or its loads might move up past the wait for the last launch.
    float_suffix="f",
    preludes=_header("numbers.cuh", "packrt_")
    | _header("order.cuh", "packrt_follow")
    | _header("copies.cuh", "packrt_stages")
    | _header("matrices.cuh", "packrt_multiply"),
)

DIALECTS = {
    "cuda": _CUDA,
    "hip": replace(
        _CUDA,
        operations={
            "reinterpret": "__builtin_bit_cast({type}, {0})",
            "shuffle": "__shfl_xor({0}, {1})",
            "from_half": "(float)__builtin_bit_cast(_Float16, (unsigned short){0})",
            "to_half": "(unsigned)__builtin_bit_cast(unsigned short, (_Float16){0})",
        },
        restrict="__restrict__",
        preludes={},
    ),
    "opencl": Dialect(
        types=_TYPES
        | {"int8": "char", "uint32": "uint", "int64": "long", "uint64": "ulong"}
        | {"float64": "double"},
        head="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) "
        "void {name}({parameters})",
        positions={"blockIdx.x": "get_group_id(0)", "threadIdx.x": "get_local_id(0)"},
        barrier="barrier(CLK_LOCAL_MEM_FENCE)",
        operations={
            "reinterpret": "as_{type}({0})",
            "from_half": "packrt_from_half({0})",
            "to_half": "packrt_to_half({0})",
        },
        pointers={"global": "__global ", "shared": "__local "},
        shared="__local",
        restrict="restrict",
        vector="(uint{})",
        preludes={"double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"}
        | _header("numbers.cl", "packrt_"),
    ),
    "metal": Dialect(
        types=_TYPES | {"int8": "char", "int64": "long", "uint64": "ulong"},
        head="kernel void {name}({parameters}, uint block [[threadgroup_position_in_grid]], "
        "uint member [[thread_position_in_threadgroup]])",
        positions={"blockIdx.x": "block", "threadIdx.x": "member"},
        barrier="threadgroup_barrier(mem_flags::mem_threadgroup)",
        operations={
            "reinterpret": "as_type<{type}>({0})",
            "from_half": "(float)as_type<half>((ushort){0})",
            "to_half": "(unsigned)as_type<ushort>((half){0})",
        },
        pointers={"global": "device ", "shared": "threadgroup "},
        shared="threadgroup",
        vector="uint{}",
        preludes={"kernel": "#include <metal_stdlib>\nusing namespace metal;\n"},
        has_slots=True,
    ),
}

"""What processors can do, as tables. New hardware is a new row. The first row that fits wins."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Tile:
    """Sums that stay in registers."""

    rows: int
    vectors: int
    slowdown: float = 1


@dataclass(frozen=True)
class Vectors:
    feature: str  # by LLVM's name
    lanes: int  # of float32
    registers: int
    tiles: tuple[Tile, ...]
    narrow_tile: Tile  # the tallest of two vectors, for attention's scores

    def __post_init__(self) -> None:
        for tile in (*self.tiles, self.narrow_tile):
            needed = (tile.rows + 1) * tile.vectors + 1
            assert needed <= self.registers, f"{tile} needs {needed} registers"


_IN_16 = 16, (Tile(6, 2, 1.1), Tile(2, 4, 1.5), Tile(8, 1, 1.8)), Tile(6, 2)
_IN_32 = 32, (Tile(6, 4), Tile(8, 3), Tile(8, 2, 1.1), Tile(8, 1, 1.8)), Tile(12, 2)
VECTORS = (
    Vectors("avx512bw", 16, *_IN_32),
    Vectors("avx", 8, *_IN_16),
    Vectors("neon", 4, *_IN_32),
    Vectors("", 4, *_IN_16),
)


@dataclass(frozen=True, repr=False)
class Dot:
    """An instruction that sums a group of narrow products into each lane."""

    feature: str
    lanes: int  # of 32 bits
    intrinsic: str  # LLVM's; without one, it is spelt out in plain arithmetic
    left: str
    right: str
    sums: str = "int32"  # those of int16 hold a block of 32 products only if weights have 4 bits
    accumulates: bool = True  # whether it also takes the sums so far
    is_by_tiles: bool = False  # of 16 rows by 16 lanes, in registers of their own

    def __post_init__(self) -> None:
        assert np.dtype(self.left).itemsize == np.dtype(self.right).itemsize < 4, self
        assert (self.left == "bfloat16") == (self.sums == "float32"), self
        assert self.feature in " ".join(FEATURES.values()).split(), self

    def __repr__(self) -> str:
        return self.intrinsic or self.feature

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.left).itemsize

    @property
    def group(self) -> int:
        return 32 // self.bits


# LLVM's names for the instructions that it may use unasked, or that our kernels ask for.
FEATURES = {
    "x86_64": "sse2 sse3 ssse3 sse4.1 sse4.2 sse4a popcnt avx avx2 fma f16c bmi bmi2 lzcnt movbe "
    "gfni avxvnni avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni avx512vbmi avx512vbmi2 "
    "avx512ifma avx512bitalg avx512vpopcntdq avx512bf16 avx512fp16 amx-tile amx-int8 amx-bf16",
    "aarch64": "neon dotprod fullfp16 i8mm bf16 sve sve2",
}
_BYTES, _WORDS = ("uint8", "int8"), ("int16", "int16", "int32", False)
_HALVES = ml_dtypes.bfloat16.__name__, ml_dtypes.bfloat16.__name__, "float32"
DOTS = (
    Dot("amx-int8", 16, "llvm.x86.tdpbusd", *_BYTES, is_by_tiles=True),
    Dot("avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512", *_BYTES),
    Dot("avx512bw", 16, "llvm.x86.avx512.pmaddubs.w.512", *_BYTES, "int16", False),
    Dot("avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512", *_WORDS),
    Dot("avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256", *_BYTES),
    Dot("avx2", 8, "llvm.x86.avx2.pmadd.ub.sw", *_BYTES, "int16", False),
    Dot("avx2", 8, "llvm.x86.avx2.pmadd.wd", *_WORDS),
    Dot("sse2", 8, "", *_WORDS),
    Dot("sse2", 4, "llvm.x86.sse2.pmadd.wd", *_WORDS),
    Dot("i8mm", 4, "llvm.aarch64.neon.usdot", *_BYTES),
    Dot("dotprod", 4, "llvm.aarch64.neon.sdot", "int8", "int8"),
    Dot("neon", 4, "", *_WORDS),
    Dot("amx-bf16", 16, "llvm.x86.tdpbf16ps", *_HALVES, is_by_tiles=True),
    Dot("avx512bf16", 16, "llvm.x86.avx512bf16.dpbf16ps.512", *_HALVES),
    Dot("bf16", 4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", *_HALVES),
)
# With one of these, a CPU turns float16 into float32 in one instruction.
WIDENING_HALVES = ("f16c", "neon")


@dataclass(frozen=True)
class Block:
    """The part of a product that a GPU's block of threads computes. All are powers of two."""

    rows: int
    columns: int
    own_rows: int  # that one thread loads
    own_columns: int
    depth: int  # of a slice in shared memory
    parts: int = 1  # of each slice, which separate threads sum
    resident: int = 1  # blocks among which a multiprocessor's registers are shared out

    @property
    def sums(self) -> int:
        return self.own_rows * self.own_columns

    @property
    def threads(self) -> int:
        return self.rows * self.columns * self.parts // self.sums

    def cost(self, depth: Any) -> Any:
        """Its time on a multiprocessor, beside other blocks'. Each element that is read counts."""
        reads = 4 * (self.own_rows + self.own_columns)
        each = self.rows * self.columns * (self.sums + reads) // self.sums
        return depth * (each + 16 * (self.rows + self.columns)) + 32 * self.rows * self.columns


@dataclass(frozen=True)
class WarpBlock:
    """The same for tensor cores. Hopper is quickest if `warps` is a multiple of four."""

    rows: int
    columns: int
    warps: int  # that share out the rows
    depth: int
    stages: int  # the most slices that shared memory holds
    parts: int = 1
    resident: int = 1

    @property
    def sums(self) -> int:
        return self.rows * self.columns // (32 * self.warps)

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.parts

    def cost(self, depth: Any) -> Any:
        """Fetching takes longer than multiplying. The rest is for its results, and its start."""
        return depth * (self.rows + self.columns) + 2 * self.rows * self.columns + 30_000


# From the largest down. Each call of a product takes the one that would end soonest.
_BLOCKS = Block(128, 128, 8, 8, 16), Block(64, 64, 4, 4, 32), Block(32, 32, 4, 4, 64, 4)
_WARP_BLOCKS = (
    WarpBlock(128, 192, 8, 64, 4),
    WarpBlock(128, 128, 8, 64, 3, resident=2),
    WarpBlock(128, 64, 8, 64, 4, resident=2),
    WarpBlock(64, 64, 4, 64, 6),
    WarpBlock(32, 16, 2, 256, 4, 4),
)


@dataclass(frozen=True)
class Device:
    name: str  # as runtimes have it
    language: str = ""  # in which `device_code` writes its kernels; none if LLVM compiles them
    kernels: str = "gpu"  # which of `kernels.SETS` it runs
    has_float64: bool = False  # on every such device
    has_math: bool = True  # functions such as `log`, to within a few steps
    has_vectors: bool = True  # whether one instruction can move up to 16 bytes of any type
    overlaps: bool = False  # whether a launch starts while the one before it still runs
    shares_memory: bool = False  # with the host
    most_elements: int | None = 2_000_000_000  # in a tensor, since its kernels count in 32 bits
    most_blocks: int | None = None  # along one axis of a launch, if that is fewer
    threads: int = 256  # the most in a block
    shuffled: int = 1  # neighbouring threads that can read each other's registers
    multiprocessors: int = 32  # of a typical one, which a product's blocks should fill
    blocks: tuple[Block, ...] = _BLOCKS[1:]
    warp_blocks: tuple[WarpBlock, ...] = ()  # for operands of 16 bits

    def blocks_for(self, precision: str | None) -> tuple[Block | WarpBlock, ...]:
        return self.warp_blocks if precision and self.warp_blocks else self.blocks


_LARGE: dict[str, Any] = {
    "has_float64": True,
    "shuffled": 32,
    "multiprocessors": 132,
    "blocks": _BLOCKS,
}
_CUDA = Device("cuda", "cuda", overlaps=True, warp_blocks=_WARP_BLOCKS, **_LARGE)
# By TVM's kind of target.
DEVICES = {
    "llvm": Device("cpu", kernels="cpu", has_float64=True, shares_memory=True, most_elements=None),
    "cuda": _CUDA,
    "nvptx": _CUDA,
    "rocm": Device("rocm", "hip", **_LARGE),
    "metal": Device("metal", "metal"),
    "opencl": Device("opencl", "opencl"),
    "vulkan": Device("vulkan", "spirv", has_math=False, has_vectors=False, most_blocks=65535),
}

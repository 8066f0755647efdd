"""What only CUDA's kernels do: overlap the launch before them, and use Hopper's larger products."""

from .c import C
from .dialects import DIALECTS
from .writer import Memory, Place, Value

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


class Cuda(C):
    """A kernel starts while the last still runs, and waits for it before it touches a tensor."""

    def __init__(self) -> None:
        super().__init__(DIALECTS["cuda"])
        self._wait_at: int | None = None

    def declare(self, memory: Memory) -> None:
        if memory.space != "shared.dyn":
            return super().declare(memory)
        memory.handle = "packrt_slices"
        # Swizzling goes by the bits of an address.
        return self._shared.append("  extern __shared__ __align__(1024) unsigned packrt_slices[];")

    def _element(self, place: Place) -> str:
        if place[0].space == "global" and self._wait_at is None:
            self._wait_at = self._outermost if self._depth > 1 else len(self._lines)
        return super()._element(place)

    def act(self, name: str, arguments: list[Place | Value]) -> None:
        action, *settings = name.split(".")
        # A prefetch reads nothing, so it need not wait.
        element = super()._element if action == "prefetch" else self._element
        texts = [x.handle if isinstance(x, Value) else f"&{element(x)}" for x in arguments]
        if action == "multiply_group":
            self._multiply_group(_PTX_TYPES[settings[0]], int(settings[1]), *texts)
        else:
            self._say(f"packrt_{'_'.join([action, *settings])}({', '.join(texts)});")

    def _multiply_group(
        self, dtype: str, columns: int, sums: str, words: str, *operands: str
    ) -> None:
        """The instruction names each of its sums, so no function can stand for every width."""
        count, left, right = (
            columns // 2,
            *(", ".join([words, *operands[n : n + 2]]) for n in (0, 2)),
        )
        names = ", ".join(f"%{n}" for n in range(count))
        registers = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
        self._say("#ifdef __CUDA_ARCH_FEAT_SM90_ALL")
        self._say(
            f'{{ float* sums = {sums}; asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16'
            f'.f32.{dtype}.{dtype} {{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"'
            f' : {registers} : "l"(packrt_describe({left})), "l"(packrt_describe({right}))); }}'
        )
        self._say("#endif")

    def finish(self, name: str, threads: int, resident: int) -> bytes:
        self._lines.insert(self._wait_at or 0, "  packrt_follow();")
        return super().finish(name, threads, resident)

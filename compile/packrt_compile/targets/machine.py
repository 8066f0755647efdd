"""The rows of `hardware` that one target has."""

from dataclasses import dataclass
from typing import Any

from . import hardware
from .hardware import Device, Dot, Vectors
from .levels import Level
from .systems import System, system_of, this_triple


@dataclass(frozen=True)
class Machine:
    name: str
    target: Any  # TVM's, with its host
    device: Device
    architecture: str  # the host's
    features: tuple[str, ...]  # that every processor must have
    level: Level | None = None
    later: tuple["Machine", ...] = ()  # the higher levels, for which a library has kernels too
    # If its instructions are to be spelt out in plain arithmetic, the target that will run them.
    emulator: Any = None

    @property
    def levels(self) -> tuple["Machine", ...]:
        return self, *self.later

    @property
    def triple(self) -> str:
        return str(self.target.host.attrs.get("mtriple") or this_triple())

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def is_emulated(self) -> bool:
        return self.emulator is not None

    @property
    def compiled_for(self) -> Any:
        return self.emulator or self.target

    @property
    def vectors(self) -> Vectors:
        return next(row for row in hardware.VECTORS if row.feature in (*self.features, ""))

    def dot(self, sums: str, words: int, weight_bits: int = 8) -> Dot | None:
        """Tiles need rows of a multiple of 16 `words`."""
        kinds = (sums, "int16") if weight_bits <= 4 else (sums,)
        rows = (
            row for row in hardware.DOTS if row.lanes == self.vectors.lanes and row.sums in kinds
        )
        rows = (row for row in rows if not row.is_by_tiles or (words and words % 16 == 0))
        return next((row for row in rows if row.feature in self.features), None)

    def widens_cheaply(self, dtype: str) -> bool:
        """Whether weights of that type cost less to convert in each call than to store wide."""
        if dtype != "float16":
            return True
        has_instruction = not set(self.levels[-1].features).isdisjoint(hardware.WIDENING_HALVES)
        return has_instruction or not self.device.shares_memory

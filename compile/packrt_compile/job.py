"""The steps that every model goes through, whichever front end has read it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes

from . import passes
from .emit import codegen, description, linking
from .emit.module import Module
from .emit.weights import Weights
from .errors import Unchecked
from .ir.encodings import Encoding
from .ir.program import Program
from .targets.machine import Machine

Listener = Callable[[str], object]

BYTE_STEP = 2.0**-6  # the share by which activations of 8 bits may move a product
_CACHE_STEP = 2.0**-10  # and by which keys and values of 16 bits may


@dataclass(frozen=True)
class Job:
    machine: Machine
    encoding: Encoding | None
    precision: str | None
    rounds_activations: bool
    may_round: bool  # whether it would, if the weights were integers
    checks: bool
    tolerance: float | None
    say: Listener
    warn: Listener  # for what the user must know
    explain: Listener | None

    @property
    def product_step(self) -> float:
        """The share by which rounding its operands may move a product."""
        step = float(ml_dtypes.finfo(self.precision).eps) if self.precision else 0
        if not self.rounds_activations:
            return step
        return max(step, BYTE_STEP if self.machine.device.shares_memory else _CACHE_STEP)

    def lower(self, program: Program) -> None:
        program.precision, program.rounds_activations = self.precision, self.rounds_activations
        program.may_round = self.may_round
        passes.lower(program, self.machine, self.encoding, self.explain)
        for note in dict.fromkeys(program.notes):
            self.warn(note)

    def build(
        self, program: Program, apart: Weights, more: dict[str, Any]
    ) -> Callable[[Path], None]:
        """Gives a function that writes the library. `more` goes into its description."""
        self.say(f"writing kernels for {sum(len(graph.plan) for graph in program.graphs())} steps")
        module = Module(program, self.machine, apart)
        whole = module.finish(
            description.describe(program, self.machine, apart, module.replayed, more)
        )
        self.say(f"generating code for {self.machine.name}")
        return partial(linking.link, codegen.bytecode(whole, self.machine), module)

    def check(
        self, framework: str, compare: Callable[[], tuple[float, float | None]]
    ) -> float | None:
        """`compare` gives the largest difference, and how far any rounding moves the results."""
        if not self.checks:
            return None
        self.say(f"comparing with {framework}")
        try:
            difference, loss = compare()
        except Unchecked as reason:
            self.warn(f"not compared: {reason}")
            return None
        self.say(f"the largest difference is {difference:.2g}")
        if loss is not None:
            self.say(f"the rounding that was asked for moves the results by {loss:.2%}")
        return difference

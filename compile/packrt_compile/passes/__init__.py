"""The steps from a front end's program to one whose kernels can be written."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir import nodes, text
from ..ir.encodings import Encoding
from ..ir.program import Program
from ..ir.verify import verify
from ..targets.machine import Machine
from . import (
    batching,
    bounding,
    bypassing,
    encoding,
    expansion,
    fusion,
    masking,
    narrowing,
    paging,
    recognition,
    skipping,
    tiling,
    winograd,
)


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Program], None]
    removes: tuple[type[nodes.Node], ...] = ()


def pipeline(machine: Machine, weights: Encoding | None) -> list[Pass]:
    parts = nodes.Conv, nodes.Softmax, nodes.Norm, nodes.Rope
    return [
        Pass("import", lambda program: None),
        Pass("recognise", recognition.run),
        Pass("page", paging.run, (nodes.PagedAttention,)),
        Pass("mask", lambda program: masking.run(program, machine)),
        Pass("winograd", lambda program: winograd.run(program, machine, weights)),
        Pass("expand", lambda program: expansion.run(program, machine), parts),
        Pass("encode", lambda program: encoding.run(program, machine, weights)),
        Pass("tile", lambda program: tiling.run(program, machine), (nodes.Layer,)),
        Pass("bypass", lambda program: bypassing.run(program, machine)),
        Pass("batch", batching.run),
        Pass("narrow", lambda program: narrowing.run(program, machine)),
        Pass("bound", lambda program: bounding.run(program, machine)),
        Pass("skip", lambda program: skipping.run(program, machine)),
        Pass("fuse", fusion.run),
    ]


def lower(
    program: Program,
    machine: Machine,
    weights: Encoding | None = None,
    explain: Callable[[str], object] | None = None,
) -> None:
    """`weights` is the encoding that the user asks for. `explain` gets each pass's outcome."""
    gone: tuple[type[nodes.Node], ...] = ()
    for step in pipeline(machine, weights):
        program.remarks.clear()
        try:
            step.run(program)
            verify(program, step.name, gone := (*gone, *step.removes))
        finally:
            if explain:
                reasons = [f"remark: {node}: {why}" for node, why in dict.fromkeys(program.remarks)]
                explain("\n".join([f"=== after {step.name}", *text.lines(program), *reasons, ""]))

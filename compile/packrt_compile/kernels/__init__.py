"""Writes each kernel's loops in their final form. This is where CPUs and GPUs part."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ..ir import lowered, nodes
from ..ir.nodes import Node
from ..ir.packing import Packing
from ..ir.program import Cache
from ..ir.stages import Stage
from ..targets.machine import Machine
from . import seeds, sequential
from .cache import CacheWriter
from .code import Code
from .cpu import arithmetic as cpu_arithmetic
from .cpu import attention as cpu_attention
from .cpu import cache as cpu_cache
from .cpu import pairs as cpu_pairs
from .cpu import panels as cpu_panels
from .cpu import products as cpu_products
from .cpu import rows as cpu_rows
from .cpu import windows as cpu_windows
from .cpu import winograd as cpu_winograd
from .gpu import attention as gpu_attention
from .gpu import cache as gpu_cache
from .gpu import elements as gpu_elements
from .gpu import lines as gpu_lines
from .gpu import products as gpu_products
from .gpu import rows as gpu_rows
from .gpu.code import GpuCode

Writer = Callable[[Code, Stage], None]


@dataclass(frozen=True)
class Kernels:
    code: type[Code]
    group: Callable[[Packing, str], int]  # for a constant of some type
    packs_activations: bool  # whether a right operand that varies must be in panels too
    elements: Writer
    product: Writer
    attention: Writer
    rows: Writer
    look_up: Callable[[Code, lowered.PackedRows], None]
    for_cache: Callable[[Cache], dict[str, CacheWriter]]  # those that are quicker than the plain

    def write(self, code: Code, node: Node, stages: list[Stage]) -> None:
        match node:
            case lowered.Panels():
                cpu_panels.write_packing(code, node)
            case lowered.PackedRows():
                self.look_up(code, node)
            case nodes.Sequential():
                sequential.write(code, node)
            case nodes.Seed():
                seeds.write(code, node)
        with code.side_by_side():
            for stage in stages:
                own = {"windows": self.elements, "winograd": cpu_winograd.write}
                (own.get(kind := _stage_kind(stage)) or getattr(self, kind))(code, stage)


def instructions(machine: Machine, stages: list[Stage]) -> Hashable:
    """Levels of processor for which this is equal would get the same kernel."""
    dots: list[Hashable] = []
    for node in (x for stage in stages for x in stage.anchors if machine.device.shares_memory):
        if isinstance(node, lowered.Product):
            dots.append(cpu_arithmetic.dot_for(node, machine))
        elif isinstance(node, lowered.TiledAttention):
            dots.append(cpu_pairs.dot_for(node, machine))
    return machine.vectors, *dots


def kind_of(node: Node, stages: list[Stage]) -> str:
    """The kernel's name in profiles."""
    if stages:
        return _stage_kind(stages[-1])
    names = {lowered.Panels: "pack", lowered.PackedRows: "look_up", nodes.Seed: "seed"}
    return node.op if isinstance(node, nodes.Sequential) else names.get(type(node), "elements")


def _stage_kind(stage: Stage) -> str:
    anchor = stage.anchors[0] if stage.anchors else None
    if isinstance(anchor, lowered.Winograd):
        return "winograd"
    if isinstance(anchor, lowered.Tiled):
        return "product" if isinstance(anchor, lowered.Product) else "attention"
    return "rows" if stage.reduces_rows else "windows" if anchor else "elements"


SETS = {
    "cpu": Kernels(
        code=Code,
        group=lambda packing, dtype: 4 if dtype == "int8" and packing.depth % 4 == 0 else 1,
        packs_activations=True,
        elements=cpu_windows.write,
        product=cpu_products.write,
        attention=cpu_attention.write,
        rows=cpu_rows.write,
        look_up=cpu_panels.write_look_up,
        for_cache=cpu_cache.writers,
    ),
    "gpu": Kernels(
        code=GpuCode,
        group=gpu_lines.group,
        packs_activations=False,
        elements=gpu_elements.write,
        product=gpu_products.write,
        attention=gpu_attention.write,
        rows=gpu_rows.write,
        look_up=gpu_products.write_look_up,
        for_cache=gpu_cache.writers,
    ),
}


def choose(machine: Machine) -> Kernels:
    return SETS[machine.device.kernels]

"""Stages that reduce their rows. A group of threads shares each row, and a block has several."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from ...ir import dims, nodes
from ...ir.nodes import Node
from ...ir.stages import Stage
from .. import scalar
from ..code import Code, Expr, Index, ceiling, index, least, load
from ..elements import Run
from ..sums import Ranges, in_blocks
from .code import GpuCode
from .runs import Runs, width_for

_EACH = 4  # runs for one thread, if there are enough threads
_FEWEST_THREADS = 64  # in a block
_IN_REGISTERS = 8  # runs that a thread reads only once, for all its passes over a row
_BLOCK = 32  # runs that a thread sums as one block


def write(code: Code, stage: Stage) -> None:
    assert isinstance(code, GpuCode)
    *outer, extent = stage.shape
    rows, most, width = code.count(outer), code.machine.device.threads, width_for(code, stage)
    length = code.split(code.size(extent), width)[0]
    # A length that varies may be far greater than is typical.
    wanted = -(-length // _EACH) if dims.is_static(extent) else most
    group = min(1 << max(wanted - 1, 0).bit_length(), most)
    together = max(_FEWEST_THREADS // group, 1)
    with code.launch(ceiling(rows, together), group * together) as (block, thread):
        number, lane = code.split(thread, group)
        row = code.let(block * together + number)
        # Threads past the last row repeat it, since all must reach the barriers.
        cursor = code.advance(code.start(stage.views()), range(len(outer)), least(row, rows - 1))
        steps, totals = ceiling(length, group), dict[Node, Expr]()
        is_kept = isinstance(steps, int) and 0 < steps <= _IN_REGISTERS
        runs = Runs(code, stage, steps if is_kept else 1, width)

        def column_at(step: Index) -> Index:
            """If the row is not that long, it repeats the last run."""
            return code.let(least(step * group + lane, length - 1) * width)

        def fetched(step: Index) -> tuple[Index, Index, Expr]:
            """The run's slot, its column, and whether the row has it."""
            if not is_kept:
                runs.fetch(0, cursor, column_at(step))
            return step if is_kept else 0, column_at(step), index(step * group + lane) < length

        if is_kept:
            with code.unrolled(steps) as step:
                runs.fetch(step, cursor, column_at(step))
        for node in (node for node in reversed(stage.members) if isinstance(node, nodes.Reduce)):

            def term(step: Index, node: nodes.Reduce = node) -> Expr:
                (slot, column, is_inside), nothing = (
                    fetched(step),
                    scalar.identity(node.op, node.dtype),
                )
                total = code.holding(nothing)
                with runs.each(slot, cursor, column) as (_, run):
                    run.known |= totals
                    factors = [run.value(x) for x in stage.members[node]]
                    value = code.let(scalar.product(code, factors, node.dtype))
                    code.store(
                        total, 0, scalar.combine(code, node.op, code.let(load(total)), value)
                    )
                return code.let(tirx.Select(is_inside, load(total), nothing))

            own = _own_part(code, node, steps, term)
            combine = partial(scalar.combine, code, node.op)
            totals[node] = code.across(own, group * together, group, combine)
        if not stage.destination.strides[-1]:
            with code.when(tirx.And(row < rows, index(lane) < 1)):
                Run(code, stage, cursor, 0, 1, totals).store()
            return
        with code.short_loop(steps, _IN_REGISTERS) as step:
            slot, column, is_inside = fetched(step)
            with code.when(tirx.And(row < rows, is_inside)):
                runs.store(slot, cursor, column, lambda _: totals)


def _own_part(code: Code, node: nodes.Reduce, steps: Index, term: Callable[[Index], Expr]) -> Expr:
    def reduce_block(ranges: Ranges) -> Expr:
        [(first, count)], total = ranges, code.scratch(1, node.dtype)
        code.store(total, 0, scalar.identity(node.op, node.dtype))
        with code.short_loop(count, _IN_REGISTERS) as step:
            value, so_far = term(first + step), code.let(load(total))
            code.store(total, 0, scalar.combine(code, node.op, so_far, value))
        return total

    if node.op != "add":
        return load(reduce_block([(0, steps)]))
    return load(in_blocks(code, [steps], _BLOCK, (1, 1, node.dtype), reduce_block))

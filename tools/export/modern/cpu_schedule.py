"""A tuning-free CPU schedule for fused Relax kernels, and a build that applies it."""

import tvm
from tvm import relax, s_tir, tirx

LANES = 32  # widest run of the last output axis that one tile keeps in registers


def _extent(sch: s_tir.Schedule, loop: object) -> int | None:
    extent = sch.get(loop).extent
    return int(extent) if isinstance(extent, tirx.IntImm) else None


def _divisor(extent: int | None, limit: int) -> int:
    """The largest power of two up to `limit` that divides a static extent, else 1."""
    return min(extent & -extent, limit) if extent else 1


def _schedule_block(sch: s_tir.Schedule, block: object) -> None:
    loops, axes = sch.get_loops(block), sch.get(block).iter_vars
    if not loops or len(loops) != len(axes):
        return
    kinds = [(loop, axis.iter_type) for loop, axis in zip(loops, axes, strict=True)]
    spatial = [loop for loop, kind in kinds if kind == tirx.IterVar.DataPar]
    reduce = [loop for loop, kind in kinds if kind == tirx.IterVar.CommReduce]
    if not spatial or len(spatial) + len(reduce) != len(loops):
        return
    lanes = _divisor(_extent(sch, spatial[-1]), LANES)
    spatial[-1], vector = sch.split(spatial[-1], [None, lanes])
    sch.reorder(*spatial, *reduce, vector)
    outer = sch.fuse(*spatial)
    sch.parallel(outer)
    if lanes > 1:
        sch.vectorize(vector)
    if reduce:
        # Accumulate in a small stack tile. Scope "local" would allocate a workspace per tile.
        sch.reverse_compute_at(sch.cache_write(block, 0, "global"), outer)
        sch.decompose_reduction(block, reduce[0])


def _schedule(func: tirx.PrimFunc) -> tirx.PrimFunc:
    sch = s_tir.Schedule(func)
    try:
        blocks = sch.get_child_blocks(sch.get_sblock("root"))
    except s_tir.ScheduleError:
        return func
    for block in blocks:
        attempt = sch.copy()
        try:
            _schedule_block(attempt, block)
        except s_tir.ScheduleError:
            continue  # this block stays serial
        sch = attempt
    return sch.mod["main"]


def fuse(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Legalise and fuse a Relax module, leaving its kernels unscheduled."""
    with target:
        mod = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(mod))
        return relax.transform.DeadCodeElimination()(mod)


def build(mod: tvm.IRModule, target: tvm.target.Target) -> relax.VMExecutable:
    """Fuse, schedule and compile a Relax module."""
    mod = fuse(mod, target)
    for name, func in list(mod.functions_items()):
        if isinstance(func, tirx.PrimFunc):
            mod[name] = _schedule(func)
    return relax.build(mod, target)

"""The function that makes a language model's KV cache, with the kernels that the cache calls."""

from typing import Any

from tvm import ir, relax

from ..ir.program import Cache
from ..kernels.cache.declared import extent
from .kernels import Kernels

_SIZES = "max_batch_size max_total_seq_len prefill_chunk_size page_size support_sliding_window"
_ATTENTION = "ragged prefill decode prefill_sliding decode_sliding prefill_tree ragged_tree"


def add_constructor(builder: Any, kernels: Kernels, cache: Cache) -> None:
    """The arguments are those of TVM's own runtime, which has room for more kinds of model."""
    own, number = kernels.for_cache(cache), relax.prim_value
    sizes = {name: extent(name) for name in _SIZES.split()}
    inputs = [relax.Var(f"{name}_", relax.ShapeType([value])) for name, value in sizes.items()]
    theta = cache.rotary.theta if cache.rotary else 1
    arguments = [
        relax.ShapeExpr([*sizes.values(), 1024]),  # and the window of local layers
        relax.ShapeExpr([0, cache.layers]),
        *map(number, (cache.query_heads, cache.key_heads, cache.width, cache.width)),
        relax.ShapeExpr([0] * cache.layers),  # all are of the usual kind
        number(False),  # it is not shared between machines
        *map(number, (int(bool(cache.rotary)), 1, theta, 0)),  # whether, and how, it rotates
        relax.const(0, cache.dtype),  # shows the cache its type and device
        own["append"],
        own["append"],  # for MLA
        *(relax.Tuple([ir.StringImm("tirx"), own[name]]) for name in _ATTENTION.split()),
        relax.Tuple([]),  # for MLA
        relax.Tuple([own["merge"]]),
        *(own[name] for name in ("split", "copy_page", "read", "compact")),
    ]
    with builder.function("create_tir_paged_kv_cache", inputs):
        name = "vm.builtin.paged_attention_kv_cache_create"
        builder.emit_func_output(relax.call_pure_packed(name, *arguments, ty_args=relax.AnyType()))

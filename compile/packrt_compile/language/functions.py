"""The functions that MLC-LLM's engine calls, for any family."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir import control, nodes
from ..ir.encodings import TABLE_BITS, Encoding
from ..ir.graph import Graph
from ..ir.program import Program
from ..ir.view import View
from .families import FAMILIES, Family
from .network import Network
from .settings import Watched
from .stored import Stored

_CACHE, _HEAD = "paged_kv_cache", "lm_head.weight"
LONG = "_long"  # ends the names of the functions for sequences past LongRoPE's original context
_LANES = 1024


def build(
    config: Any, weights: Mapping[str, Stored], encoding: Encoding | None
) -> tuple[Program, int | None]:
    """Also gives the length past which a sequence needs the functions that end in `LONG`."""
    config, program = Watched(config), Program()
    family, width = FAMILIES[config.model_type](config), config.hidden_size
    if config.num_hidden_layers < 1 or not getattr(config, "is_causal", True):
        raise CompileError(
            "expected one or more causal layers; see num_hidden_layers and is_causal"
        )

    def network(graph: Graph) -> Network:
        return Network(graph, weights, family.prefix, encoding)

    def on_rows(name: str) -> tuple[Network, View]:
        graph = Graph(program, name)
        return network(graph), graph.input(
            "x", (graph.axis("rows", "the tokens", low=0), width), "float32"
        )

    net = network(graph := program.function("embed"))
    embedding, head = _tables(net, family)
    graph.operation = f"Embedding `{family.embedding}`"
    ids = graph.input("input_ids", [graph.axis("length", "axis 0 of input `input_ids`")], "int32")
    rows = net.rows(embedding, ids, "a token").slice(1, 0, width)
    graph.output("embeddings", family.embedded(net, rows))

    last, x = on_rows("logits")
    normed, last.graph.operation = family.last_norm(last, x), "Linear `lm_head`"
    last.graph.output("logits", family.last_step(last, last.times(normed, head)))

    long_from = family.long_from()
    for ending in ("", LONG) if long_from else ("",):
        body, x = on_rows(f"layers{ending}")
        body.cache, body.is_long = body.graph.input(_CACHE, (), nodes.OPAQUE), bool(ending)
        body.graph.output("x", family.layers(body, x))
        for name in ("prefill", "decode", "batch_prefill", "batch_decode", "batch_verify"):
            _forward(network(program.function(name + ending)), body.graph, last.graph, width)
    config.expect_all_read()
    return program, long_from


def add_candidates(program: Program, vocabulary: int) -> None:
    """For a device from which reading all the logits back would take long."""
    graph = program.function("candidates")
    graph.operation = "the function `candidates`"
    logits = graph.input("logits", (vocabulary,), "float32")
    operands = logits, graph.input("inverse_temperature", (1,), "float32")
    found = graph.add(nodes.Sequential, (_LANES, 4), "float32", operands, "candidates", ())
    graph.output("candidates", found)


def _tables(net: Network, family: Family) -> tuple[View, View]:
    """The embedding and the last layer's matrix. Files that tie them need have only one."""
    config, names = family.config, [f"{family.embedding}.weight", _HEAD]
    found = {name: stored for name in names if (stored := net.find(name))}
    if config.tie_word_embeddings and found:
        first, *other = found.values()
        if not other or np.array_equal(first.read(), other[0].read()):
            names = [next(iter(found))] * 2
    shape = config.vocab_size, config.hidden_size
    embedding, head = (
        net.weight({name: shape}, least_bits=TABLE_BITS, is_product=True) for name in names
    )
    return embedding, head


def _forward(net: Network, layers: Graph, logits: Graph, width: int) -> None:
    graph, name = net.graph, net.graph.name.removesuffix(LONG)
    graph.operation = f"the function `{name}`"
    count = 1 if name == "decode" else graph.axis("tokens", "the tokens of input `input_embeds`")
    leading = (count, 1) if name == "batch_decode" else (1, count)
    x = graph.reshape(graph.input("input_embeds", (*leading, width), "float32"), (count, width))
    if name == "batch_prefill":
        rows = graph.axis("rows", "axis 0 of input `logit_positions`", low=0)
        wanted = graph.input("logit_positions", (rows,), "int32")
        # Before the cache is changed.
        graph.check_values(wanted, 0, count - 1, ("expected a row from 0 to ", count - 1))
    cache = graph.input(_CACHE, (), nodes.OPAQUE)
    [x] = control.call(graph, layers, x, cache)
    if name == "batch_prefill":
        x, leading = net.rows(x, wanted, "a row"), (1, rows)
    elif name == "prefill":
        x, leading = x.slice(0, count - 1, 1), (1, 1)
    [x] = control.call(graph, logits, x)
    graph.output("logits", graph.reshape(x, (*leading, x.shape[1])))
    graph.output(_CACHE, cache)

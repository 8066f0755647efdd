"""Converts a graph node by node."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from ..errors import CompileError
from ..graph import dims, nodes
from ..graph.builder import Graph
from ..shapes import Axis, Port
from ..targets import Machine
from . import folding, foreign
from .call import CONVERTERS, Call, Declined, Value, as_view

Scope = MutableMapping[str, Value]
_MOST_NAMED = 5  # nodes for each unsupported operator


def import_model(model: onnx.ModelProto, inputs: list[Port], machine: Machine) -> Graph:
    graph = Graph(machine)
    opsets = {_domain(opset.domain): opset.version for opset in model.opset_import}
    walk = _Walk(graph, opsets, {(f.domain, f.name): f for f in model.functions})
    walk.refuse_unknown([model.graph.node, *(function.node for function in model.functions)])
    scope = _declare(graph, inputs)
    results = walk.run_graph(model.graph, scope)
    walk.report_faults()
    for output, value in zip(model.graph.output, results, strict=True):
        assert value is not None
        view = as_view(graph, value)
        is_borrowed = isinstance(view.base, nodes.Input | nodes.Constant)
        graph.outputs[output.name] = graph.copy(view) if is_borrowed else graph.whole(view)
    return graph


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _declare(graph: Graph, inputs: list[Port]) -> Scope:
    scope: Scope = {}
    for port in inputs:
        for number, axis in enumerate(port.axes):
            if isinstance(axis, Axis) and axis.name not in graph.axes:
                meaning = f"axis {number} (`{axis.name}`) of input `{port.name}`"
                assumption = "positive" if axis.low else "nonnegative"
                graph.axes[axis.name] = graph.symbol(meaning, **{assumption: True})
                graph.limit(graph.axes[axis.name], axis.low, axis.high)
        shape = [graph.axes[axis.name] if isinstance(axis, Axis) else axis for axis in port.axes]
        view = scope[port.name] = graph.add(nodes.Input, shape, port.dtype, (), port.name)
        assert isinstance(view.base, nodes.Input)
        graph.inputs.append(view.base)
    return scope


def _label(node: onnx.NodeProto) -> str:
    return f"`{node.name or node.output[0]}`"


def _nested(graph_nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in graph_nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)


def _schema(node: onnx.NodeProto, opset: int) -> defs.OpSchema | None:
    domain = _domain(node.domain)
    return (
        defs.get_schema(node.op_type, opset, domain)
        if defs.has(node.op_type, opset, domain)
        else None
    )


@dataclass
class _Walk:
    graph: Graph
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str], onnx.FunctionProto]

    def __post_init__(self) -> None:
        self.faults: dict[str, list[str]] = {}

    def refuse_unknown(self, bodies: Iterable[Iterable[onnx.NodeProto]]) -> None:
        for node in (node for body in bodies for node in _nested(body)):
            domain = _domain(node.domain)
            schema = _schema(node, self.opsets.get(domain, 1))
            if not (
                (not domain and node.op_type in (*CONVERTERS, "If", "Constant"))
                or (node.domain, node.op_type) in self.functions
                or (schema and (schema.has_function or schema.has_context_dependent_function))
                or foreign.knows(domain, node.op_type)
            ):
                name = f"{domain}.{node.op_type}".lstrip(".")
                self.faults.setdefault(f"the operator {name} is not supported", []).append(
                    _label(node)
                )

    def report_faults(self) -> None:
        lines = []
        for fault, labels in self.faults.items():
            labels = list(dict.fromkeys(labels))
            more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
            lines.append(f"{fault}: node {', '.join(labels[:_MOST_NAMED])}{more}")
        if lines:
            raise CompileError("\n  ".join(["cannot import the model:", *lines]))

    def run_graph(self, body: onnx.GraphProto, outer: Scope) -> list[Value | None]:
        own = {t.name: numpy_helper.to_array(t) for t in body.initializer if t.name not in outer}
        scope: Scope = ChainMap(dict(own), outer)
        refused = {label for labels in self.faults.values() for label in labels}
        for node in body.node:
            # What follows from a fault is passed over, so that unrelated faults are all found.
            if self.faults and (
                _label(node) in refused or not all(name in scope for name in node.input if name)
            ):
                continue
            self.graph.operation = f"{node.op_type} {_label(node)}"
            try:
                self.run_node(node, scope, self.opsets)
            except (CompileError, Declined) as error:
                self.faults.setdefault(f"{node.op_type}: {error}", []).append(_label(node))
            except (IndexError, KeyError, TypeError, ValueError) as error:
                fault = f"{node.op_type}: its inputs or attributes are not as expected ({error!r})"
                self.faults.setdefault(fault, []).append(_label(node))
        for output in body.output:
            if output.name not in scope and not self.faults:
                raise CompileError(f"no node of the graph gives its output `{output.name}`")
        return [scope.get(output.name) for output in body.output]

    def run_node(self, node: onnx.NodeProto, scope: Scope, opsets: Mapping[str, int]) -> None:
        for name in filter(None, node.input):
            if name not in scope:
                raise CompileError(f"no earlier node gives its input `{name}`")
        inputs = [scope[name] if name else None for name in node.input]
        call = Call(self.graph, node, opsets.get(_domain(node.domain), 1), inputs)
        results = self._convert(call, scope)
        if any(node.output[len(results) :]):
            raise CompileError(f"only its first {len(results)} outputs are supported")
        scope.update((n, v) for n, v in zip(node.output, results, strict=False) if v is not None)

    def _convert(self, call: Call, scope: Scope) -> list[Value] | list[Value | None]:
        node, is_standard = call.node, not _domain(call.node.domain)
        if function := self.functions.get((node.domain, node.op_type)):
            return self._expand(call, function, {a.name: a for a in function.attribute_proto})
        if is_standard and node.op_type == "If":
            if not isinstance(test := call.value(0), np.ndarray):
                raise CompileError(
                    "its condition depends on the inputs; fix their shapes if it tests those"
                )
            return self.run_graph(
                call.attribute("then_branch" if test.item() else "else_branch"), scope
            )
        if is_standard and node.op_type == "Constant":
            [(name, value)] = ((a.name, helper.get_attribute_value(a)) for a in node.attribute)
            is_tensor, dtype = name == "value", "float32" if "float" in name else "int64"
            return [numpy_helper.to_array(value) if is_tensor else np.array(value, dtype)]
        if is_standard and _schema(node, call.opset) and (folded := folding.fold(call)):
            return folded
        reason = "this form is not supported"
        if is_standard and node.op_type in CONVERTERS:
            try:
                result = CONVERTERS[node.op_type](call)
                return result if isinstance(result, list) else [result]
            except Declined as declined:
                reason = str(declined)
        elif (schema := _schema(node, call.opset)) and (function := _definition(call, schema)):
            defaults = {name: a.default_value for name, a in schema.attributes.items()}
            try:
                return self._expand(call, function, defaults)
            except (CompileError, Declined) as error:
                reason = str(error)
        if not foreign.knows(_domain(node.domain), node.op_type):
            raise CompileError(reason)
        return foreign.convert(call)

    def _expand(
        self, call: Call, function: onnx.FunctionProto, defaults: Mapping[str, onnx.AttributeProto]
    ) -> list[Value | None]:
        """Converts the nodes by which a model, or ONNX itself, defines an operator."""
        given = {**defaults, **{attribute.name: attribute for attribute in call.node.attribute}}
        scope: Scope = {
            n: v for n, v in zip(function.input, call.inputs, strict=False) if v is not None
        }
        absent = set(function.input) - set(scope)
        opsets = {**self.opsets, **{_domain(o.domain): o.version for o in function.opset_import}}
        for template in function.node:
            inputs = ["" if name in absent else name for name in template.input]
            node = helper.make_node(
                template.op_type, inputs, template.output, domain=template.domain
            )
            for attribute in template.attribute:
                source = (
                    given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
                )
                if source is not None and source.type:
                    node.attribute.append(source)
                    node.attribute[-1].name = attribute.name
            self.run_node(node, scope, opsets)
        return [scope.get(name) for name in function.output]


def _definition(call: Call, schema: defs.OpSchema) -> onnx.FunctionProto | None:
    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        types = [_type_of(value).SerializeToString() for value in call.inputs]
        version = max(schema.context_dependent_function_opset_versions)
        text = schema.get_context_dependent_function_with_opset_version(
            version, call.node.SerializeToString(), types
        )
    else:
        return None
    return onnx.FunctionProto.FromString(text) if text else None


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [extent if dims.is_static(extent) else None for extent in value.shape]
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape
    )

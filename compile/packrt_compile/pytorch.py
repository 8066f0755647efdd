"""PyTorch's models, through its ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .errors import CompileError
from .sources import Arrays, Source


@contextmanager
def failing_as(operation: str) -> Iterator[None]:
    """Also keeps the exporter's remarks about its own internals from the user."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # it runs the user's own code
        raise CompileError(f"{operation}: {error.__cause__ or error}") from error
    finally:
        logging.disable(logging.NOTSET)


def from_archive(path: Path) -> Source:
    with (
        failing_as(f"expected an archive from torch.export.save in {path}"),
        path.open("rb") as file,
    ):
        program = torch.export.load(file)
    return _from_program(program)


def from_object(model: Any, example_inputs: Any, dynamic_shapes: Any, **names: list[str]) -> Source:
    if isinstance(model, torch.export.ExportedProgram):
        return _from_program(model)
    if not isinstance(model, torch.nn.Module):
        raise CompileError(
            f"expected a path, a name or a torch.nn.Module, got a {type(model).__name__}"
        )
    if example_inputs is None:
        raise CompileError("a torch.nn.Module needs example_inputs")
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        args, kwargs = (
            tuple(example_inputs)
            if isinstance(example_inputs, tuple | list)
            else (example_inputs,),
            {},
        )
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        return _export(model, args, kwargs, dynamic_shapes, **names)
    finally:
        for module, mode in modes.items():
            module.training = mode


def _from_program(program: torch.export.ExportedProgram) -> Source:
    if program.example_inputs is None:
        raise CompileError("the exported program has no example inputs")
    args, kwargs = program.example_inputs
    return _export(program, args, kwargs, None)


def _export(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    **port_names: list[str],
) -> Source:
    with failing_as("PyTorch cannot export the model"):
        exported = torch.onnx.export(
            model,
            args,
            kwargs=kwargs,
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
            **port_names,
        )
    assert exported is not None and exported.exported_program is not None
    program, proto = exported.exported_program, exported.model_proto
    module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = [value.name for value in proto.graph.input]
    if len(names) != len(tensors):
        raise CompileError(
            f"expected the model's {len(names)} inputs to be tensors, got {len(tensors)}"
        )

    def run(inputs: Arrays) -> list[np.ndarray]:
        given = {
            at: torch.from_numpy(inputs[name]) for at, name in zip(tensors, names, strict=True)
        }
        args, kwargs = pytree.tree_unflatten(
            [given.get(at, leaf) for at, leaf in enumerate(leaves)], structure
        )
        modes = {part: part.training for part in module.modules()}
        try:
            for part in modes:
                part.training = False
            with torch.no_grad():
                results = pytree.tree_leaves(module(*args, **kwargs))
        finally:
            for part, mode in modes.items():
                part.training = mode
        return [result.numpy() for result in results if isinstance(result, torch.Tensor)]

    source = Source(proto, "PyTorch", run)
    source.examples = {
        name: leaves[at].detach().numpy() for at, name in zip(tensors, names, strict=True)
    }
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for value in proto.graph.input:
        sizes = getattr(traced.get(value.name), "shape", ())
        for size, dim in zip(sizes, value.type.tensor_type.shape.dim, strict=False):
            limits = (
                program.range_constraints.get(size.node.expr)
                if isinstance(size, torch.SymInt)
                else None
            )
            if limits is not None:
                # PyTorch writes 2 for any axis that it has not specialised to 0 or 1.
                low, high = int(limits.lower), int(limits.upper) if limits.upper < 2**31 else None
                source.bounds[dim.dim_param] = (low if low > 2 else 1, high)
    return source


class _Tensors(torch.nn.Module):
    """A Transformers model that returns its tensors alone, in order."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def named(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*inputs).values())


def from_transformers(name: str) -> Source:
    notes = []
    with failing_as(f"loading {name} with Transformers"):
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        model.config.use_cache, main = False, model.main_input_name
        if config.is_encoder_decoder:
            model = model.get_encoder()
            notes.append("this model has an encoder and a decoder; only the encoder is compiled")
        inputs, axes = _example(config, main)
        wrapped, example = _Tensors(model, list(inputs)), tuple(inputs.values())
        outputs = list(wrapped.named(*example))
    source = from_object(
        wrapped, example, ((axes,) * len(inputs),), input_names=list(inputs), output_names=outputs
    )
    source.notes = notes
    return source


def _example(config: Any, main: str) -> tuple[dict[str, torch.Tensor], dict[int, str]]:
    """Inputs as the model's tokenizer or processor would give them, and their dynamic axes."""
    random = torch.Generator().manual_seed(0)
    if main == "input_ids":
        ids = torch.randint(min(config.vocab_size, 1000), (2, 9), generator=random)
        inputs = {main: ids, "attention_mask": torch.ones_like(ids)}
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs, {0: "batch", 1: "length"}
    shape: tuple[int, ...]
    if main == "pixel_values":
        shape, axes = (getattr(config, "num_channels", 3), *_image_size(config)), {0: "batch"}
    elif main == "input_features":
        shape, axes = (config.num_mel_bins, 2 * config.max_source_positions), {0: "batch"}
    elif main == "input_values":
        shape, axes = (16000,), {0: "batch", 1: "samples"}
    else:
        raise ValueError(f"its input is `{main}`; pass the module and example inputs from Python")
    return {main: torch.randn(2, *shape, generator=random)}, axes


def _image_size(config: Any) -> tuple[Any, ...]:
    """The size that the model's image processor gives, which its own `image_size` need not be."""
    from transformers import image_processing_base

    try:
        settings = image_processing_base.ImageProcessingMixin.get_image_processor_dict(
            config.name_or_path
        )[0]
    except OSError:
        settings = {}
    size = settings.get("crop_size") or settings.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        return size.get("height", size.get("shortest_edge")), size.get(
            "width", size.get("shortest_edge")
        )
    return (size, size) if isinstance(size, int) else tuple(size)

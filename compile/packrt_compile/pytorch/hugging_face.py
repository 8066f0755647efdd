"""A Hugging Face model that has no ONNX file, through Transformers."""

from typing import Any

import torch
import transformers

from ..errors import CompileError
from ..hub import Repository
from ..sources import Source
from . import encoder_decoder, export, failing_as

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")


class _Tensors(torch.nn.Module):
    """A Transformers model that returns some of its tensors alone, in order."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.left_out: list[str] = []

    def named(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        tensors = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}
        return {name: x for name, x in tensors.items() if name not in self.left_out}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*inputs).values())


class _Tower(torch.nn.Module):
    """One side of a model such as CLIP. Its vectors have a length of 1, as the whole model's do."""

    def __init__(self, model: torch.nn.Module, side: str, names: list[str]) -> None:
        super().__init__()
        self.model, self.side, self.names = model, side, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        given = dict(zip(self.names, inputs, strict=True))
        found = getattr(self.model, f"get_{self.side}_features")(**given)
        vectors = found if isinstance(found, torch.Tensor) else found.pooler_output
        return vectors / vectors.norm(dim=-1, keepdim=True)


def _exported(
    module: torch.nn.Module,
    inputs: dict[str, torch.Tensor],
    axes: dict[int, str],
    outputs: list[str],
) -> Source:
    example: Any = (*inputs.values(),), {}
    shapes = ((axes,) * len(inputs),)
    return export(
        module.eval(), example, shapes, False, input_names=[*inputs], output_names=outputs
    )


def _towers(repository: Repository, model: Any) -> dict[str, Source]:
    sides = {
        "text": (model.config.text_config, "input_ids"),
        "image": (model.config.vision_config, "pixel_values"),
    }
    found = {}
    for side, (config, main) in sides.items():
        inputs, axes = _example(repository, config, main)
        found[side] = _exported(_Tower(model, side, [*inputs]), inputs, axes, [f"{side}_embeds"])
    return found


def from_transformers(repository: Repository, is_body: bool = False) -> dict[str, Source]:
    """Its functions. Of a body, only the encoder is wanted."""
    notes: list[str] = []
    transformers.logging.disable_progress_bar()
    with failing_as(f"loading {repository.name} with Transformers"):
        with repository.settings() as settings:
            config = transformers.AutoConfig.from_pretrained(settings, **repository.options)
            repository.fetch_weights()
            model, missing = _load(repository, settings, config, notes)
        model.config.use_cache, main = False, model.main_input_name
        lack = (
            f"{repository.name} lacks {len(missing)} of its model's weights, such as {missing[:3]}"
        )
        has_towers = all(hasattr(model, f"get_{side}_features") for side in ("text", "image"))
        if has_towers:
            if missing:
                raise CompileError(lack)
            return _towers(repository, model)
        inputs, axes = _example(repository, getattr(config, "encoder", config), main)
        generates = config.is_encoder_decoder and model.can_generate()
        is_whole = generates and not is_body
        if is_whole and (not missing or encoder_decoder.has_its_weights(model, inputs)):
            return encoder_decoder.functions(model, inputs, axes)
        # A detector's decoder is just more layers, and so is a classifier's.
        is_bare = config.is_encoder_decoder and model is model.base_model and main != "pixel_values"
        if generates or is_bare or (is_body and config.is_encoder_decoder):
            model = model.get_encoder()
            notes += ["this model cannot generate; only its encoder is compiled"] * (not is_body)
        elif config.is_encoder_decoder and hasattr(model, "classification_head"):
            model = encoder_decoder.Classifier(model)
        wrapped, example = _Tensors(model, list(inputs)).eval(), tuple(inputs.values())
        with torch.no_grad():
            outputs = wrapped.named(*example)
    wrapped.left_out = [name for name, x in outputs.items() if missing and x.isnan().any()]
    if next(iter(outputs), None) in wrapped.left_out:
        raise CompileError(lack)
    notes += [f"`{name}` is left out, since {lack}" for name in wrapped.left_out]
    source = _exported(
        wrapped, inputs, axes, [name for name in outputs if name not in wrapped.left_out]
    )
    source.notes += notes
    return {"main": source}


def _load(
    repository: Repository, settings: str, config: Any, notes: list[str]
) -> tuple[Any, list[str]]:
    """The model, and the weights that its files lack. Those are NaN, so that any use shows."""
    name = (config.architectures or [""])[0]
    # PyTorch cannot export its fused attention with a bias that is learnt, as T5's is.
    own = {"attn_implementation": "eager"} if config.is_encoder_decoder else {}
    model, found = getattr(transformers, name, transformers.AutoModel).from_pretrained(
        repository.name,
        # A named class may want only a part of the configuration, which it picks for itself.
        config=settings if hasattr(transformers, name) else config,
        generation_config=transformers.GenerationConfig(),
        dtype=torch.float32,
        output_loading_info=True,
        **repository.options | own,
    )
    missing, weights = sorted(found["missing_keys"]), model.state_dict(keep_vars=True)
    for key in (key for key in missing if weights[key].is_floating_point()):
        weights[key].data.fill_(torch.nan)
    body = {id(weight) for weight in model.base_model.parameters()}
    head = [weight for weight in model.parameters() if id(weight) not in body]
    # Sentence Transformers saves the body alone, under the name of the model that it started from.
    if name.endswith(_PRETRAINING_HEADS) and head and all(weight.isnan().all() for weight in head):
        notes.append(
            f"its files have no weights for the head of a {name}; only the body is compiled"
        )
        config.architectures = None
        return _load(repository, settings, config, notes)
    return model, missing


def _example(
    repository: Repository, config: Any, main: str
) -> tuple[dict[str, torch.Tensor], dict[int, str]]:
    """Inputs as the model's tokenizer or processor would give them, and their dynamic axes."""
    random = torch.Generator().manual_seed(0)
    if main == "input_ids":
        ids = torch.randint(min(config.vocab_size, 1000), (2, 9), generator=random)
        if config.is_encoder_decoder and isinstance(end := config.eos_token_id, int):
            ids[ids == end], ids[:, -1] = abs(end - 1), end  # where a classifier reads its answer
        inputs = {main: ids, "attention_mask": torch.ones_like(ids)}
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs, {0: "batch", 1: "length"}
    shape: tuple[int, ...]
    if main == "pixel_values":
        shape, axes = (
            (getattr(config, "num_channels", 3), *_image_size(repository, config)),
            {0: "batch"},
        )
        if _keeps_proportions(repository):
            shape, axes = (shape[0], 256, 320), axes | {2: "height", 3: "width"}
    elif main == "input_features":
        shape, axes = (config.num_mel_bins, 2 * config.max_source_positions), {0: "batch"}
    elif main == "input_values":
        shape, axes = (16000,), {0: "batch", 1: "samples"}
    else:
        raise ValueError(f"its input is `{main}`; pass the module and example inputs from Python")
    return {main: torch.randn(2, *shape, generator=random)}, axes


def _processing(repository: Repository) -> dict[str, Any]:
    settings = (repository.read_json("processor_config.json") or {}).get("image_processor")
    return settings or repository.read_json("preprocessor_config.json") or {}


def _keeps_proportions(repository: Repository) -> bool:
    settings = _processing(repository)
    return "max_size" in settings or (
        isinstance(size := settings.get("size"), dict) and "longest_edge" in size
    )


def _image_size(repository: Repository, config: Any) -> tuple[Any, ...]:
    """The size that the model's image processor gives, which its own `image_size` need not be."""
    settings = _processing(repository)
    size = settings.get("crop_size") or settings.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        return size.get("height", size.get("shortest_edge")), size.get(
            "width", size.get("shortest_edge")
        )
    return (size, size) if isinstance(size, int) else tuple(size)

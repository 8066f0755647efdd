"""The ONNX files that are measured: downloaded, or written by each of PyTorch's exporters."""

from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

TEXT = {0: "batch", 1: "length"}
# A name, its class in Transformers, its place on Hugging Face, an input's shape and dynamic axes.
EXPORTED = [
    (
        "DistilBERT",
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        (128,),
        TEXT,
    ),
    (
        "ResNet-18",
        "AutoModelForImageClassification",
        "microsoft/resnet-18",
        (3, 224, 224),
        {0: "batch", 2: "height", 3: "width"},
    ),
    (
        "ResNet-50",
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        (3, 224, 224),
        {0: "batch", 2: "height", 3: "width"},
    ),
    ("DINOv2-small", "AutoModel", "facebook/dinov2-small", (3, 224, 224), {0: "batch"}),
    ("Whisper-tiny's encoder", "AutoModel", "openai/whisper-tiny", (80, 3000), {0: "batch"}),
]


def minilm(file: str) -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def exported(folder: Path) -> Iterator[tuple[str, Path, tuple[int, ...]]]:
    """A label, a file, and the shape of its inputs after the batch."""
    for name, kind, place, shape, axes in EXPORTED:
        for exporter in ("dynamo", "TorchScript"):
            path = folder / f"{place.split('/')[1]}-{exporter}.onnx"
            if not path.exists():
                model = getattr(transformers, kind).from_pretrained(place)
                model = FirstOutput(
                    model.encoder if model.config.is_encoder_decoder else model
                ).eval()
                inputs = {"x": torch.randn(2, *shape)}
                if axes is TEXT:
                    ids = torch.randint(1000, (2, *shape))
                    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                dynamic = (
                    {"dynamic_shapes": ((axes,) * len(inputs),)}
                    if exporter == "dynamo"
                    else {"dynamic_axes": dict.fromkeys(inputs, axes)}
                )
                partial = path.with_suffix(".partial")
                torch.onnx.export(
                    model,
                    tuple(inputs.values()),
                    partial,
                    input_names=list(inputs),
                    dynamo=exporter == "dynamo",
                    external_data=False,
                    verbose=False,
                    **dynamic,
                )
                partial.rename(path)
            yield f"{name}, {exporter}", path, shape

"""Each file here describes a family of models, and is found by being here."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ...errors import CompileError
from ...ir.view import View
from ..network import Network

FAMILIES: dict[str, type["Family"]] = {}  # by `model_type`


@dataclass
class Family(ABC):
    config: Any  # a `Watched` one

    prefix = "model"  # of the names of the body's weights
    embedding = "model.embed_tokens"

    def __init_subclass__(cls, types: tuple[str, ...]) -> None:
        FAMILIES.update(dict.fromkeys(types, cls))

    @abstractmethod
    def layers(self, net: Network, x: View) -> View:
        """From the tokens' embeddings to what the last layer gives."""

    @abstractmethod
    def last_norm(self, net: Network, x: View) -> View: ...

    def embedded(self, net: Network, x: View) -> View:
        return x

    def last_step(self, net: Network, logits: View) -> View:
        return logits

    def long_from(self) -> int | None:
        """The length past which a sequence needs the layers that `Network.is_long` gives."""
        return None


def expect_family(name: object) -> None:
    if name not in FAMILIES:
        raise CompileError(
            f"the family {name} is not supported for generating text, only "
            f"{', '.join(sorted(FAMILIES))}; for one pass of the model, give --kind library"
        )


for _found in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_found.name}", __package__)

"""The part of ONNX Runtime's interface that most programs use."""

import enum
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._description import description
from ._native import Cancellation, Device, Model, device, devices, load_module
from ._values import InputError

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "rocm": "ROCMExecutionProvider"}
_CPU = "CPUExecutionProvider"
_TYPES = {"float32": "float", "float64": "double"}


class GraphOptimizationLevel(enum.Enum):
    """It has no effect."""

    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = 0, 1, 2, 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.Enum):
    """It has no effect."""

    ORT_SEQUENTIAL, ORT_PARALLEL = 0, 1


class SessionOptions:
    """`intra_op_num_threads` gives the model threads of its own. Other settings are for preparing
    a model, which packrt-compile has done, and so have no effect.
    """

    intra_op_num_threads = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """It has no effect."""


class RunOptions:
    """Setting `terminate` stops the calls that were given this."""

    def __init__(self) -> None:
        self._terminate = False
        self._cancellation = Cancellation()

    @property
    def terminate(self) -> bool:
        """While it is set, calls fail."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._cancellation.cancel()
        elif self._terminate:
            self._cancellation = Cancellation()
        self._terminate = value


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    type: str | None
    shape: list[int | str | None] | None


@dataclass(frozen=True)
class ModelMetadata:
    """What the ONNX file said about itself."""

    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """A compiled model behind the methods of ONNX Runtime's class.

    It runs on the kind of device that it was compiled for. Of `providers` and `provider_options`,
    only a `device_id` counts.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        module = load_module(path_or_bytes)
        settings = [
            *(provider_options or ()),
            *(p[1] for p in providers or () if isinstance(p, tuple)),
        ]
        index = next((int(x["device_id"]) for x in settings if "device_id" in x), 0)
        kind = module.usual_device.type
        threads = sess_options.intra_op_num_threads if sess_options else 0
        self.model = Model(
            module, device(kind, index * (kind != "cpu")), threads=threads if threads > 0 else None
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays."""
        if run_options is not None:
            return list(run_options._cancellation.run(self.run, output_names, input_feed))
        try:
            arrays = self.model._run_to_arrays(input_feed)
        except InputError:
            if not any(isinstance(x, list) for x in input_feed.values()):
                raise
            arrays = self.model._run_to_arrays(self._without_lists(input_feed))
        if not output_names:
            return arrays
        if unknown := [name for name in output_names if name not in self._positions]:
            raise InputError(f"run: expected outputs among {[*self._positions]}, got {unknown}")
        return [arrays[self._positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        """Their names, types and shapes."""
        return self._ports("inputs")

    def get_outputs(self) -> list[NodeArg]:
        """Their names, types and shapes."""
        return self._ports("outputs")

    def get_providers(self) -> list[str]:
        """ONNX Runtime's name for the model's device, and then that for the CPU."""
        return _providers([self.model.device])

    def get_modelmeta(self) -> ModelMetadata:
        """The ONNX file's `metadata_props`."""
        return ModelMetadata(description(self.model).get("metadata", {}))

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.model.signature()["outputs"])}

    def _ports(self, side: str) -> list[NodeArg]:
        return [
            NodeArg(
                name,
                dtype and f"tensor({_TYPES.get(dtype, dtype)})",
                None if shape is None else [*shape],
            )
            for name, (dtype, shape) in self.model.signature()[side].items()
        ]

    def _without_lists(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        import numpy as np

        types = {name: dtype for name, (dtype, _) in self.model.signature()["inputs"].items()}
        return {
            name: np.array(x, types.get(name)) if isinstance(x, list) else x
            for name, x in inputs.items()
        }


def _providers(found: list[Device]) -> list[str]:
    return [*dict.fromkeys(_PROVIDERS[x.type] for x in found if x.type in _PROVIDERS), _CPU]


def get_available_providers() -> list[str]:
    """ONNX Runtime's names for this machine's devices."""
    return _providers(devices())


def get_device() -> str:
    """As ONNX Runtime says it: GPU or CPU."""
    return "GPU" if get_available_providers()[1:] else "CPU"


def disable_telemetry_events() -> None:
    """packrt has none."""

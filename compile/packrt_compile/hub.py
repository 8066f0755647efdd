"""A Hugging Face model, in a folder or on the hub."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from .errors import CompileError
from .files import first_bytes, refuse_lfs_pointer

# What Transformers reads for a model's configuration and its tokenizer.
TOKENIZER_SETTINGS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_SETTINGS += ["added_tokens.json", "chat_template.jinja"]
_TEXTS = (*TOKENIZER_SETTINGS, "config.json", "vocab.json", "chat_template.json")
_VOCABULARIES = ("merges.txt", "tokenizer.model")


@dataclass(frozen=True)
class Repository:
    name: str  # on the hub, or the path of a folder
    revision: str | None

    @staticmethod
    def of(model: Any, revision: str | None) -> "Repository | None":
        """None for a file or an object, though a folder's settings or weights stand for it."""
        path = Path(model) if isinstance(model, str | os.PathLike) else None
        if revision and (path is None or path.exists()):
            raise CompileError(
                f"a revision needs the name of a model on the hub, got {path or 'an object'}"
            )
        if path is None:
            return None
        if path.is_file():
            stands_for_folder = path.suffix.lower() in (".json", ".safetensors")
            return Repository(str(path.parent), None) if stands_for_folder else None
        is_file = path.suffix.lower() in (".onnx", ".pt2", ".pt", ".gguf")
        if not path.exists() and (is_file or len(path.parts) > 2 or str(model)[:1] in "./~"):
            raise CompileError(f"no file or folder is called {model}")
        return Repository(str(model), revision)

    @property
    def folder(self) -> Path | None:
        return Path(self.name) if Path(self.name).is_dir() else None

    @property
    def options(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        return {"revision": self.revision or "main", "trust_remote_code": False}

    def find(self, file: str) -> Path | None:
        """Without a connection, a file that the cache lacks counts as absent."""
        try:
            return self._fetch(file)
        except errors.LocalEntryNotFoundError as error:
            is_known_absent = huggingface_hub.try_to_load_from_cache(
                self.name, file, revision=self.revision
            )
            # A mirror says that a file is absent by the status alone.
            cause = error.__cause__
            is_refused = (
                isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code != 404
            )
            if not is_known_absent and (is_refused or file in self._files()):
                raise CompileError(
                    f"the Hugging Face hub did not give {file} of {self.name} "
                    f"({_brief(error.__cause__ or error)}); try again, or set HF_HUB_OFFLINE=1 to "
                    "use the cache alone"
                ) from error
            return None

    def fetch_weights(self) -> None:
        """Transformers would take any failure to get them for their absence."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if self.find(name):
                return
            if index := self.read_json(f"{name}.index.json"):
                for shard in set(index.get("weight_map", {}).values()) if self.folder else ():
                    self.find(shard)
                return

    @contextmanager
    def settings(self) -> Iterator[str]:
        """A name for Transformers, which takes only UTF-8 without the mark that editors may add."""
        texts = [path for name in _TEXTS if (path := Path(self.name, name)).is_file()]
        if all(_encoding_of(path) == "utf-8" for path in texts):
            yield self.name
            return
        with tempfile.TemporaryDirectory() as copy:
            for path in texts:
                Path(copy, path.name).write_bytes(path.read_text(_encoding_of(path)).encode())
            for path in filter(None, map(self.find, _VOCABULARIES)):
                shutil.copy(path, copy)
            yield copy

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise CompileError(f"expected JSON in {path}: {error}") from error
        if not isinstance(settings, dict):
            raise CompileError(f"expected a JSON object in {path}, got a {type(settings).__name__}")
        return settings

    def config(self) -> dict[str, Any]:
        """Its `config.json`, or an error that says why there is none to use."""
        if adapter := self.read_json("adapter_config.json"):
            base = adapter.get("base_model_name_or_path", "another model")
            raise CompileError(
                f"{self.name} is an adapter for {base}, which compiles only to a language model's "
                "folder; for a library, merge the two with PEFT's merge_and_unload first"
            )
        try:
            is_there = self._fetch("config.json")
        except errors.LocalEntryNotFoundError as error:
            cause = (
                "HF_HUB_OFFLINE is set"
                if huggingface_hub.is_offline_mode()
                else _brief(error.__cause__ or error)
            )
            raise CompileError(
                f"{self.name} is no file or folder, and is not in the cache; "
                f"the Hugging Face hub cannot be reached ({cause})"
            ) from error
        if not is_there:
            if gguf := [name for name in self._files() if name.lower().endswith(".gguf")]:
                raise CompileError(
                    f"{self.name} has GGUF files, each of which compiles to a language model's "
                    f"folder; give the path of one on this machine: {', '.join(gguf[:8])}"
                )
            raise CompileError(f"expected a model.onnx or a config.json in {self.name}")
        return self.read_json("config.json") or {}

    def only_gguf(self) -> Path | None:
        """A folder that has nothing else to compile stands for its one GGUF file."""
        if not self.folder or any(map(self.find, ("config.json", "model.onnx"))):
            return None
        found = [name for name in self._files() if name.lower().endswith(".gguf")]
        return self.folder / found[0] if len(found) == 1 else None

    def _files(self) -> list[str]:
        if self.folder:
            return sorted(path.name for path in self.folder.iterdir())
        try:
            return huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except Exception:  # it would only have made a message better
            return []

    def _fetch(self, file: str) -> Path | None:
        if self.folder:
            if not (path := self.folder / file).is_file():
                return None
            refuse_lfs_pointer(path)
            return path
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CompileError(
                f"{self.name} is gated: ask for access on its page at Hugging Face, and log in "
                "with `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CompileError(
                f"{self.name} has no revision `{self.revision or 'main'}`"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CompileError(
                f"{self.name} is no file or folder, nor a model on Hugging Face; "
                "for a private one, log in with `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.HfHubHTTPError as error:
            raise CompileError(
                f"the Hugging Face hub refuses {self.name}: {_brief(error)}"
            ) from error


def _encoding_of(path: Path) -> str:
    return json.detect_encoding(first_bytes(path))


def _brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

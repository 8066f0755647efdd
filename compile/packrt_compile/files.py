"""The first look at a file that the user gives."""

from pathlib import Path

from .errors import CompileError


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def refuse_lfs_pointer(path: Path) -> None:
    """A clone without Git LFS leaves one in place of each large file."""
    if first_bytes(path).startswith(b"version https://git-lfs"):
        raise CompileError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the file")

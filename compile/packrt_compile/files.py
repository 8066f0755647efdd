"""The first look at a file that the user gives."""

from pathlib import Path

from .errors import CompileError


def first_bytes(path: Path) -> bytes:
    """Refuses the file that a clone without Git LFS leaves in place of a large one."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CompileError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the file")
    return start

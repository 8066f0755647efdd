"""Lists the public names and signatures of the Python package in the folder given."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def items(owner: str, body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.If):
            yield from items(owner, node.body + node.orelse)
        elif isinstance(node, ast.ClassDef):
            yield f"{owner}.{node.name}"
            yield from items(f"{owner}.{node.name}", node.body)
        elif isinstance(node, ast.FunctionDef):
            marks = "".join(f" @{ast.unparse(mark)}" for mark in node.decorator_list)
            result = ast.unparse(node.returns) if node.returns else "None"
            yield f"{owner}.{node.name}({ast.unparse(node.args)}) -> {result}{marks}"
        elif isinstance(node, ast.AnnAssign):
            yield f"{owner}.{ast.unparse(node.target)}"


def is_public(item: str) -> bool:
    parts = item.partition("(")[0].split(".")
    # The package calls this constructor itself, to give an object its class.
    if parts[1:] == ["Object", "__new__"]:
        return False
    return parts[1] in exported and all(p.endswith("__") or not p.startswith("_") for p in parts)


package = Path(sys.argv[1])
exported = ast.literal_eval((package / "__init__.py").read_text().partition("__all__ =")[2].strip())
trees = (ast.parse(path.read_text()) for path in package.glob("*.py*"))
found = {item for tree in trees for item in items(package.name, tree.body)}
print(*sorted(filter(is_public, found)), sep="\n")

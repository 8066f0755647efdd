"""Lists the public names that are only strings: variables, features, spans, keys and globals.

The standard input is the output of `packrt bench --json --profile`.
"""

import json
import re
import sys
from pathlib import Path

import tomllib

IN_SOURCE = {
    "variable": ("src", r'"((?:PACKRT_(?!TEST)|TVM_NUM|OMP_NUM)\w+)"'),
    "span": ("src", r'_span!\(\s*"(\w+)"'),
    "global function": (
        "src/builtins",
        r'"((?:ffi|relax(?!\.VMExecutable")|runtime|tvm|vm)\.[\w.]+|__tvm\w+)"[,\]]',
    ),
    "language built-in": ("crates/llm/src/builtins", r'\badd(?:_packed)?\(\s*"(\w+)"'),
    "generate key": (
        "cli/src",
        r'"(text|\w*tokens|finish|seconds\w*|\w*messages?|logprobs|chosen|top)"[]:]',
    ),
    "memory_stats key": ("ffi/python/src", r'figures\.set_item\("(\w+)"'),
}

report = json.load(sys.stdin)
lines = {f"bench key {key}" for key in report} | {f"kernel key {k}" for k in report["kernels"][0]}
for manifest in ("Cargo.toml", "cli/Cargo.toml", "crates/llm/Cargo.toml"):
    parsed = tomllib.loads(Path(manifest).read_text())
    lines |= {f"feature {parsed['package']['name']}/{name}" for name in parsed["features"]}
for what, (folder, pattern) in IN_SOURCE.items():
    source = "".join(path.read_text() for path in Path(folder).rglob("*.rs"))
    lines |= {f"{what} {name}" for name in re.findall(pattern, source)}
print(*sorted(lines), sep="\n")

"""The same programs from an older compiler -> kernels.so, mlp.so and control.so.

Usage: export_older.py CASES. Instead of recording cases again, this replays those of the
current compiler (the folder CASES) on the older runtime.
"""

import json
import sys
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm
from tvm import relax, tirx
from tvm.script import relax as R

from common import cpu_target, export, flatten, load_vm, to_tvm


def accept_current_names() -> None:
    """TVM 0.25 says "struct info" where later versions say "type"."""
    if hasattr(relax, "TensorStructInfo"):
        relax.TensorType = relax.TensorStructInfo
        invoke = R.invoke_pure_closure
        R.invoke_pure_closure = lambda *args, ty_args: invoke(*args, sinfo_args=ty_args)


def read(folder: Path, value: Any) -> Any:
    return (
        np.load(folder / value["file"]).view(value["dtype"]) if isinstance(value, dict) else value
    )


def replay(library: Any, folder: Path, *, kernels: bool = False) -> None:
    paths = sorted(folder.glob("*.json"))
    assert paths, f"no cases in {folder}"
    for path in paths:
        case = json.loads(path.read_text())
        inputs = [to_tvm(read(folder, value)) for value in case["inputs"]]
        wanted = [read(folder, value) for value in case["outputs"]]
        trailing = [to_tvm(np.zeros_like(w)) for w in wanted if kernels and w.ndim > 0]
        result = library[case["function"]](*inputs, *trailing)
        for got, want in zip(flatten(trailing or result), wanted, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), path.name
            np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), 1e-5, 1e-5)
    print(f"{folder.name}: {len(paths)} cases agree on TVM {tvm.__version__}")


def main() -> None:
    accept_current_names()
    # Importing these parses their TVMScript, which needs the names above.
    import export_kernels
    import export_relax_small

    cases = Path(sys.argv[1])
    tvm.register_global_func("demo.square", lambda i: i * i)
    path = export(tirx.build(export_kernels.module(), cpu_target()), "kernels")
    replay(tvm.runtime.load_module(str(path)), cases / "kernels", kernels=True)
    for name, mod in (("mlp", export_relax_small.mlp()), ("control", export_relax_small.Control)):
        export(relax.build(mod, cpu_target()), name)
        replay(load_vm(name), cases / name)


if __name__ == "__main__":
    main()

"""Compile what train_digits.py saved -> digits.txt, and a library for each system.

Usage: export_digits.py TRAINED.npz
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, te

from packrt_compile.emit import linking
from packrt_compile.targets import choice

from common import OUT, cpu_target, export, flatten, load_vm, to_tvm

OTHER_SYSTEMS = {
    "aarch64-linux": "digits_aarch64.so",
    "x86_64-windows": "digits.dll",
    "aarch64-macos": "digits.dylib",
}


def export_for(target: str, module: tvm.IRModule, path: Path) -> None:
    """TVM compiles it, and packrt-compile only links it."""
    machine = choice.resolve(target)
    built = relax.build(module, machine.target)
    with tempfile.TemporaryDirectory(dir=OUT) as name:
        folder = Path(name)
        built.mod.imports[0].write_to_file(str(folder / "kernels.o"))
        (folder / "modules").write_bytes(linking.packed_modules(built))
        linking.join(folder, ["kernels.o"], machine).replace(path)


def main() -> None:
    trained = np.load(sys.argv[1])
    w1, b1, w2, b2 = (relax.const(trained[name].astype("f4")) for name in ("w1", "b1", "w2", "b2"))
    x = relax.Var("x", relax.TensorType((te.var("n", "int64"), 64), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            hidden = relax.op.nn.relu(relax.op.matmul(x, w1) + b1)
            logits = builder.emit(relax.op.matmul(hidden, w2) + b2)
            both = relax.Tuple([relax.op.nn.softmax(logits), relax.op.argmax(logits, 1)])
            result = builder.emit_output(both)
        builder.emit_func_output(result)
    export(relax.build(builder.get(), cpu_target()), "digits")
    for target, name in OTHER_SYSTEMS.items():
        export_for(target, builder.get(), OUT / name)

    pixels, labels = trained["pixels"], trained["labels"]
    probabilities, best = flatten(load_vm("digits")["main"](to_tvm((pixels / 16).astype("f4"))))
    np.testing.assert_allclose(probabilities, trained["probabilities"], atol=1e-5)
    print(f"digits: {(best == labels).sum()} of {len(labels)} held-out images are right")

    # The first held-out image of each digit, whatever the model makes of it.
    _, shown = np.unique(labels, return_index=True)
    np.savetxt(OUT / "digits.txt", np.column_stack([labels, pixels])[shown], fmt="%d")
    print(f"digits: digits.txt is read as {best[shown]}")


if __name__ == "__main__":
    main()

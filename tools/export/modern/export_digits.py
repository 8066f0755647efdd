"""Compile what train_digits.py saved -> digits.so and digits.txt.

Usage: export_digits.py TRAINED.npz
"""

import sys

import numpy as np
from tvm import relax, te

from common import OUT, cpu_target, export, flatten, load_vm, to_tvm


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

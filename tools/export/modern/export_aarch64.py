"""Cross-compile for 64-bit Arm Linux -> kernels_aarch64.o, kernels_aarch64.so, mlp_aarch64.so.

They are not run here. The cases of kernels.so and mlp.so apply to them.
"""

import tvm
from tvm import relax, tirx

import export_kernels
import export_relax_small
from common import OUT, export, strip

TRIPLE = "aarch64-linux-gnu"


def main() -> None:
    target = tvm.target.Target({"kind": "llvm", "mtriple": TRIPLE})
    kernels = tirx.build(export_kernels.module(), target)
    kernels.write_to_file(str(OUT / "kernels_aarch64.o"))
    strip(OUT / "kernels_aarch64.o", f"{TRIPLE}-")
    export(kernels, "kernels_aarch64", f"{TRIPLE}-")
    export(relax.build(export_relax_small.mlp(), target), "mlp_aarch64", f"{TRIPLE}-")


if __name__ == "__main__":
    main()

"""Objects for static linking -> system_kernels.o and system_mlp/*.o.

System libraries register their symbols from a static constructor. To run them on
TVM's runtime, this script also links both into a temporary library and loads that.
"""

import ctypes
import os
import subprocess
import tarfile
import tempfile

import numpy as np
import tvm
from tvm import relax, tirx

import export_kernels
import export_relax_small
from common import OUT, cpu_target, record, run_vm, strip, to_tvm


def main() -> None:
    system = export_kernels.module().with_attr("system_lib_prefix", "demo_")
    tirx.build(system, cpu_target()).write_to_file(str(OUT / "system_kernels.o"))
    mlp = export_relax_small.mlp().with_attr("system_lib_prefix", "mlp_")
    with tempfile.TemporaryDirectory() as scratch:
        relax.build(mlp, cpu_target()).export_library(f"{scratch}/mlp.tar")
        with tarfile.open(f"{scratch}/mlp.tar") as archive:
            archive.extractall(OUT / "system_mlp", filter="data")
        if "EXPORT_TRIPLE" in os.environ:
            return
        objects = [OUT / "system_kernels.o", *sorted((OUT / "system_mlp").glob("*.o"))]
        for path in objects:
            strip(path)
        subprocess.run(["c++", "-shared", "-o", f"{scratch}/system.so", *objects], check=True)
        ctypes.CDLL(f"{scratch}/system.so")

    a, c = np.arange(5, dtype="f4"), to_tvm(np.zeros(5, "f4"))
    tvm.runtime.system_lib("demo_")["add_f32"](to_tvm(a), to_tvm(a), c)
    np.testing.assert_array_equal(c.numpy(), a + a)
    record("system_kernels", "add_f32", "add_f32", [a, a], [c.numpy()])
    vm = relax.VirtualMachine(tvm.runtime.system_lib("mlp_"), tvm.cpu())
    run_vm(vm, "system_mlp", "batch2", "main", np.eye(2, 16, dtype="f4"))


if __name__ == "__main__":
    main()

"""Kernels written against the tvm-ffi headers -> c_kernel.so, cpp_kernel.so, cpp_objects.so."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm_ffi
import tvm_ffi.cpp
from tvm_ffi import libinfo

from common import OUT, record, strip

HERE = Path(__file__).parent


def build_cpp(name: str, functions: list[str]) -> tvm_ffi.Module:
    """Build the way `load_inline` does, keeping the library."""
    with tempfile.TemporaryDirectory() as scratch:
        source = (HERE / f"{name}.cc").read_text()
        # Error messages embed __FILE__; keep this machine's folders out of them.
        folders = (scratch, libinfo.find_include_path())
        built = tvm_ffi.cpp.build_inline(
            name,
            cpp_sources=source,
            functions=functions,
            build_directory=scratch,
            extra_cflags=[f"-ffile-prefix-map={folder}=." for folder in folders],
        )
        shutil.copy(built, OUT / f"{name}.so")
    strip(OUT / f"{name}.so")
    return tvm_ffi.load_module(str(OUT / f"{name}.so"))


def build_c(name: str) -> tvm_ffi.Module:
    """Build with a bare C compiler, leaving the tvm-ffi symbols undefined."""
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    command = ["cc", "-O2", "-shared", "-fPIC", *includes, str(HERE / f"{name}.c")]
    subprocess.run([*command, "-o", OUT / f"{name}.so"], check=True)
    strip(OUT / f"{name}.so")
    return tvm_ffi.load_module(str(OUT / f"{name}.so"))


def main() -> None:
    libraries = {"c_kernel": build_c("c_kernel"), "cpp_kernel": build_cpp("cpp_kernel", ["triple"])}
    for name, lib in libraries.items():
        x, y = np.arange(6, dtype="f4"), np.zeros(6, "f4")
        lib["triple"](x, y)
        np.testing.assert_array_equal(y, 3 * x)
        record(name, "triple", "triple", [x], [y])
        try:
            lib["triple"](x, y[:2])
        except ValueError as error:
            print(f"{name}: {error}")

    names = ["greet", "reverse_ints", "describe", "call_twice", "make_adder", "iota"]
    lib = build_cpp("cpp_objects", names)
    assert lib["greet"]("runtime") == "hello, runtime"
    assert list(lib["reverse_ints"]([1, 2, 3])) == [3, 2, 1]
    assert lib["describe"](np.eye(2))["ndim"] == 2
    assert lib["call_twice"](lib["make_adder"](5), 1) == 11
    assert tvm_ffi.get_global_func("demo.negate")(4) == -4
    # `iota` is not called: it needs a host that has installed a tensor allocator.


if __name__ == "__main__":
    main()

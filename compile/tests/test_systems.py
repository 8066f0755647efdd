"""Libraries for other systems, read by LLVM's tools, which did not write them."""

import hashlib
import os
import re
import struct
import subprocess

import numpy as np
import pytest

import packrt
import packrt_compile

from support import parse, results

# It calls the C library, converts between widths of float, draws numbers and checks an index.
GRAPH = """(float[n, 8] x, int64[n] at) => (float16[n, 8] y, float[n, 8] noise) {
    wide = Cast<to = 11>(x)  sine = Sin(wide)  rows = Gather(sine, at)  y = Cast<to = 10>(rows)
    noise = RandomUniformLike(x)
}"""


def build(folder, name, target):
    packrt_compile.compile(parse(folder, GRAPH), folder / name, target=target, check=False)
    return folder / name


def dump(*words):
    return subprocess.check_output(["llvm-objdump", *words], text=True)


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_linux_library_needs_only_glibc_2_28(tmp_path, architecture):
    table = dump("--dynamic-syms", build(tmp_path, "m.so", f"{architecture}-linux"))
    needed = [line for line in table.splitlines() if "*UND*" in line and " w " not in line]
    versions = [re.search(r"GLIBC_2\.(\d+)", line) for line in needed]
    assert needed and all(found and int(found[1]) <= 28 for found in versions), needed


def test_a_windows_library_needs_only_the_system(tmp_path):
    library = build(tmp_path, "M.DLL", "x86_64-windows")
    headers = dump("--private-headers", library)
    assert set(re.findall(r"DLL Name: (\S+)", headers)) <= {"ucrtbase.dll", "ntdll.dll"}
    assert "__tvm_ffi__library_bin" in headers and "__TVMFFIErrorSetRaisedFromCStr" in headers
    with pytest.raises(ValueError, match="a Windows library.*--target x86_64-linux"):
        packrt.load_module(library)


def test_a_macos_library_needs_only_the_system_and_is_signed(tmp_path):
    library = build(tmp_path, "m.Dylib", "aarch64-macos")
    headers = dump("--macho", "--private-headers", library)
    assert re.search(r"ARM64 .* DYLIB .*NOUNDEFS.*TWOLEVEL", headers)
    assert "___tvm_ffi__library_bin" in dump("--macho", "--exports-trie", library)
    bound = dump("--macho", "--bind", "--lazy-bind", library).splitlines()
    assert {line.split()[-2] for line in bound if line.startswith("__")} == {"libSystem"}

    # The signature has a digest of each page before it.
    content = library.read_bytes()
    start = int(re.search(r"LC_CODE_SIGNATURE\s+cmdsize 16\s+dataoff (\d+)", headers)[1])
    directory = content[content.index(b"\xfa\xde\x0c\x02", start) :]
    flags, first, _, _, pages, signed, size, kind, _, bits = struct.unpack_from(
        ">6I4B", directory, 12
    )
    assert (flags & 2, signed, size, kind) == (2, start, 32, 2)
    digests = [
        hashlib.sha256(content[:signed][page << bits : page + 1 << bits]).digest()
        for page in range(pages)
    ]
    assert directory[first : first + 32 * pages] == b"".join(digests) and pages << bits >= signed


def test_compiling_needs_no_other_program_and_no_fork(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr(os, "fork")
    x = np.arange(16, dtype="float32").reshape(2, 8)
    y, _ = results(parse(tmp_path, GRAPH), x, np.array([1, 0]))
    np.testing.assert_allclose(y, np.sin(x[::-1]), atol=1e-3)

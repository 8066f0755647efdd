"""Checks that the manual lists exactly those `ffi.*` functions that our library lacks."""

import ctypes
import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

LIST_THEIRS = "import tvm_ffi; print(*tvm_ffi.registry.list_global_func_names())"

library, page = sys.argv[1:]
count, names = ctypes.c_int(), ctypes.POINTER(ctypes.c_char_p)()
assert ctypes.CDLL(library).TVMFuncListGlobalNames(ctypes.byref(count), ctypes.byref(names)) == 0
ours = {name.decode() for name in names[: count.value]}
listed = subprocess.check_output([sys.executable, "-c", LIST_THEIRS], text=True).split()
theirs = {name for name in listed if name.startswith("ffi.")}

table = re.findall(r"^\| ([^|]*)", Path(page).read_text().partition("## Left out")[2], re.M)
patterns = re.findall(r"`(ffi\.[^`]*)`", " ".join(table))
left_out = {name for name in theirs for pattern in patterns if fnmatch(name, pattern)}
assert len(theirs) > 90, theirs
assert theirs - ours == left_out, sorted((theirs - ours) ^ left_out)

"""Runs an exporter that compiles for Windows. TVM's runtime checks the Linux fixtures in its place.

Usage: for_windows.py LINUX_FIXTURES SCRIPT [ARG...]
"""

import runpy
import sys
from pathlib import Path

import tvm

fixtures, sys.argv = Path(sys.argv[1]), sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)
load = tvm.runtime.load_module
tvm.runtime.load_module = lambda path: load(str(fixtures / Path(path).name))
runpy.run_path(sys.argv[0], run_name="__main__")

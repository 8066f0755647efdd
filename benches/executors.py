"""Times recorded cases with the `time_evaluator` of whichever runtime classic TVM's package loads.

Usage: executors.py FOLDER CASE...   It prints each case's name and its nanoseconds for one call.
"""

import json
import statistics
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm.runtime import relax_vm
from tvm.runtime.executor import AotModule
from tvm.runtime.vm import Executable, VirtualMachine


def main() -> None:
    folder, device = Path(sys.argv[1]), tvm.cpu()
    cases = {case["name"]: case for case in json.loads((folder / "cases.json").read_text())}
    for name in sys.argv[2:]:
        case = cases[name]
        library = tvm.runtime.load_module(str(folder / case["library"]))
        args = [tvm.nd.array(np.load(folder / file)) for file in case["inputs"]]
        if case["executor"] == "relax":
            module, function = relax_vm.VirtualMachine(library, device).module, "main"
        elif case["executor"] == "aot":
            module, function = library["default"](device), "run"
            AotModule(module).set_input(**dict(zip(case["names"], args, strict=True)))
            args = []
        else:
            if "bytecode" in case:
                library = Executable.load_exec(
                    bytearray((folder / case["bytecode"]).read_bytes()), library
                )
                library.load_late_bound_consts(str(folder / case["weights"]))
            machine = VirtualMachine(library, device)
            machine.set_input("main", *args)
            module, function, args = machine.module, "invoke", ["main"]
        timer = module.time_evaluator(function, device, number=1, repeat=5, min_repeat_ms=60)
        print(name, statistics.median(timer(*args).results) * 1e9)


if __name__ == "__main__":
    main()

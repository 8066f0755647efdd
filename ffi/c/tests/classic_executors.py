"""Classic TVM's own Python classes, on our C library: both virtual machines, and AotModule."""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm.runtime import container, relax_vm
from tvm.runtime.executor import AotModule
from tvm.runtime.vm import Executable, VirtualMachine

from cases import leaves, prepare

FOLDER = Path(sys.argv[1])
assert "packrt" in str(Path(tvm._ffi.base._LIB._name).resolve())


def load(name):
    return tvm.runtime.load_module(str(FOLDER / name))


def array(name):
    return np.load(FOLDER / f"{name}.npy")


def fails(call, words):
    try:
        call()
    except Exception as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"expected an error about {words}")


def check_recorded_calls():
    for case in json.loads((FOLDER / "cases.json").read_text()):
        inputs = [tvm.nd.array(np.load(FOLDER / name)) for name in case["inputs"]]
        found = leaves(prepare(FOLDER, case)(*inputs))
        for ours, name in zip(found, case["outputs"], strict=True):
            np.testing.assert_array_equal(ours, np.load(FOLDER / name), case["name"], strict=True)


def check_relay_vm():
    executable = Executable(load("vm_mlp.so"))
    assert executable.globals == ["main"] and executable.get_function_params("main") == ["data"]
    assert any("dense" in name for name in executable.primitive_ops)
    fails(executable.save, "compiler")
    machine, data = VirtualMachine(executable, tvm.cpu()), array("vm_mlp.0.in0")
    expected = [array(f"vm_mlp.0.out{at}") for at in range(2)]
    fails(lambda: machine.invoke("main"), "expected 1 inputs")
    assert (machine.get_input_index("data"), machine.get_input_index("absent")) == (0, -1)

    machine.set_one_input("main", data=tvm.nd.array(data))
    machine.invoke_stateful("main")
    np.testing.assert_array_equal([it.numpy() for it in machine.get_outputs()], expected)
    targets = [tvm.nd.empty((2, 10)) for _ in expected]
    machine.invoke_with_outputs("main", {"data": data}, targets)
    np.testing.assert_array_equal([it.numpy() for it in targets], expected)
    assert isinstance(machine.run(data=data), container.ADT)
    for end_to_end in (False, True):
        timed = machine.benchmark(
            tvm.cpu(), tvm.nd.array(data), repeat=2, number=1, end_to_end=end_to_end
        )
        assert len(timed.results) == 2

    # With a frame for each round, this would pass the limit on registers.
    loop = VirtualMachine(load("vm_loop.so"), tvm.cpu())
    assert loop.run(np.array(2_000_000, "int64")).numpy() == 1_999_999_000_000

    lists = VirtualMachine(load("vm_lists.so"), tvm.cpu())
    end = lists.invoke("count", np.array(0, "int32"))
    link = lists.invoke("count", np.array(1, "int32")).tag
    chain = container.ADT(link, [tvm.nd.array(np.array(42, "int32")), end])
    assert lists.invoke("total", chain).numpy() == 42


def check_aot():
    factory = load("aot_names.so")
    module = AotModule(factory["default"](tvm.cpu()))
    assert (module.get_num_inputs(), module.get_input_index("b.x")) == (2, 1)
    assert module.get_input_info()[1] == {"in_0": "float32", "b_x": "int8"}
    fails(lambda: module.set_input("absent", np.zeros(3)), "absent")


def check_relax_vm():
    machine = relax_vm.VirtualMachine(load("relax_mlp_bytecode.so"), tvm.cpu())
    x, expected = (
        tvm.nd.array(array("relax_mlp_bytecode.1.in0")),
        array("relax_mlp_bytecode.1.out0"),
    )
    machine.save_function("main", "saved", x)
    machine.save_function("main", "quiet", x, include_return=False)
    np.testing.assert_array_equal(machine["saved"]()[0].numpy(), expected)
    assert machine["quiet"]() is None

    seen = []

    def instrument(_, name, is_before, result, *args):
        seen.append((str(name), bool(is_before)))
        if name.startswith("matmul") and is_before:
            args[-1].copyfrom(np.ones(args[-1].shape, "float32"))
            return relax_vm.VMInstrumentReturnKind.SKIP_RUN
        return relax_vm.VMInstrumentReturnKind.NO_OP

    main = machine["main"]
    machine.set_instrument(instrument)
    assert (main(x)[0].numpy() == 1).all()
    assert {("relu", True), ("relu", False), ("vm.builtin.alloc_tensor", False)} <= set(seen)
    assert ("matmul", True) in seen and ("matmul", False) not in seen


for check in (check_recorded_calls, check_relay_vm, check_aot, check_relax_vm):
    check()
print("classic executors: ok")

"""Classic TVM's client against the server on a port. Usage: classic_client.py PORT FIXTURES"""

import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import rpc
from tvm.contrib import graph_executor
from tvm.runtime.vm import VirtualMachine

fixtures, remote = Path(sys.argv[2]), rpc.connect("127.0.0.1", int(sys.argv[1]))
device = remote.cpu()
# Both generations could have written this first request.
device.sync()


def load(name):
    remote.upload(str(fixtures / name))
    return remote.load_module(name)


data, expected = (np.load(fixtures / f"data/mlp.{name}.npy") for name in ("data", "out0"))
whole = graph_executor.GraphModule(load("mlp_factory.so")["default"](device))
parts = graph_executor.create((fixtures / "mlp.graph.json").read_text(), load("mlp.so"), device)
parts.load_params((fixtures / "mlp.params").read_bytes())
for executor in (whole, parts):
    executor.run(data=data)
    np.testing.assert_array_equal(executor.get_output(0).numpy(), expected)
assert len(whole.benchmark(device, repeat=2, number=2).results) == 2

machine = VirtualMachine(load("relay_vm.so"), device)
machine.invoke_stateful("main", tvm.nd.array(np.float32([1, 2]), device))
assert machine.get_outputs()[0].numpy().tolist() == [2, 4]

flags = np.array([True, False, True])
copied = remote.get_function("vm.builtin.copy")(tvm.nd.array(flags, device))
assert copied.dtype == "bool" and copied.numpy().tolist() == flags.tolist()
try:
    whole.module["get_output"](9)
except tvm.error.RPCError as error:
    assert "IndexError" in str(error), error
else:
    raise AssertionError("expected an error")

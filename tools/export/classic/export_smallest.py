"""The smallest libraries of the Relay VM, AOT and classic Relax: main(x) = x + x."""

from __future__ import annotations

import tvm
from tvm import relax, relay

from common import HOST, out_dir


def relay_module() -> tvm.IRModule:
    x = relay.var("x", shape=(2,))
    return tvm.IRModule.from_expr(relay.Function([x], x + x))


def relax_module() -> tvm.IRModule:
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorStructInfo((2,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.add(x, x))
    return builder.get()


def main() -> None:
    out = out_dir()
    aot = relay.build(relay_module(), target=HOST, executor=relay.backend.Executor("aot"))
    aot.export_library(str(out / "aot.so"))
    relay.vm.compile(relay_module(), target=HOST).mod.export_library(str(out / "relay_vm.so"))
    relax.build(relax_module(), target=HOST).export_library(str(out / "relax_vm.so"))


if __name__ == "__main__":
    main()

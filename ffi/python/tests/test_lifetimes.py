"""Owners, shutdown, fork, and sharing a process with TVM."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import packrt

from conftest import Register
from dlpack_structs import Managed, table_of
from support import Producer, placed, run_python

USERS: dict[str, Callable[[packrt.Tensor], Any]] = {
    "tensor": lambda tensor: tensor,
    "numpy": lambda tensor: tensor.numpy()[1:],
    "torch": torch.from_dlpack,
    "jax": jnp.from_dlpack,
    "buffer": memoryview,
    "capsule": lambda tensor: tensor.__dlpack__(max_version=(1, 0)),
    "legacy capsule": lambda tensor: tensor.__dlpack__(),
}


@pytest.mark.parametrize("use", USERS)
@pytest.mark.parametrize("wrap", [lambda x: x, Producer], ids=["fields", "protocol"])
def test_an_owner_goes_with_its_last_user(use: str, wrap: Callable[..., Any]) -> None:
    array = placed(np.ones(4, "f4"))
    alive, users = weakref.ref(array), [USERS[use](packrt.from_dlpack(wrap(array)))]
    del array
    assert alive() is not None
    dropper = threading.Thread(target=users.clear)
    dropper.start()
    dropper.join()
    assert alive() is None


def test_a_thread_without_the_gil_releases_an_owner() -> None:
    """The deleter is the start routine of a thread that Python has never seen."""
    array, managed = np.ones(4), ctypes.POINTER(Managed)()
    released_on = []
    weakref.finalize(array, lambda: released_on.append(threading.get_ident()))
    table_of(packrt.Tensor).export(packrt.from_dlpack(array), ctypes.byref(managed))
    del array
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    assert libc.pthread_create(ctypes.byref(thread), None, managed.contents.deleter, managed) == 0
    assert libc.pthread_join(thread, None) == 0
    assert released_on == [thread.value]


def test_pytorch_drops_an_owner_within_a_callback(register: Register) -> None:
    array = np.ones(4)
    alive, users = weakref.ref(array), [torch.from_dlpack(packrt.from_dlpack(array))]
    del array
    assert register("test.drop", lambda: users.clear() or alive() is None)()


def test_calls_leak_nothing(echo: packrt.Function, kernels: packrt.Module) -> None:
    array, stats = placed(np.ones(4, "f4"), 4), packrt.device("cpu").memory_stats
    before = sys.getrefcount(array), stats()["in_use"]
    for _ in range(2000):
        echo((array, b"\0\1\0", Producer(array), packrt.empty(4)))
        kernels["add_f32"](array, np.zeros(4, "f4"), array)
    with pytest.raises(TypeError):
        echo((array, object()))
    assert (sys.getrefcount(array), stats()["in_use"]) == before


def test_exit_is_clean_with_everything_still_held() -> None:
    output = run_python("""
        import os, numpy as np, torch, packrt
        from support import MODERN, Producer

        held = [packrt.from_dlpack(x) for x in (np.ones(3), Producer(np.ones(3)), torch.ones(3))]
        users = [torch.from_dlpack(held[0]), held[1].numpy(), held[2].__dlpack__()]
        packrt.register_global_func("kept", held.copy)
        packrt.Stream("cpu").__enter__()

        class Late:
            scale, write = packrt.load_module(MODERN / "kernels.so")["scale_int"], os.write

            def __del__(self):
                self.write(1, b"%d" % self.scale(6, 7))

        late = Late()
    """)
    assert output == "42"


def test_exit_is_clean_while_daemon_threads_call() -> None:
    for _ in range(5):
        run_python("""
            import threading, time, numpy as np, packrt
            from support import MODERN

            kernels = packrt.load_module(MODERN / "kernels.so")
            packrt.set_thread_count(3)
            packrt.register_global_func("demo.square", lambda i: i * i)

            def spin(function, *args):
                while True:
                    function(*args)

            for job in [("call_back_parallel", np.ones(8, "i4")), ("is_even", 2)]:
                args = (kernels[job[0]], job[1])
                threading.Thread(target=spin, args=args, daemon=True).start()
            time.sleep(0.05)
        """)


def test_a_forked_child_runs_parallel_kernels() -> None:
    run_python("""
        import multiprocessing, numpy as np, packrt
        from support import MODERN

        kernels = packrt.load_module(MODERN / "kernels.so")
        packrt.set_thread_count(4)
        packrt.register_global_func("demo.square", lambda i: i * i)

        def work(_):
            squares, a = packrt.empty(8, "int32"), np.arange(64, dtype="f4")
            b, c = np.zeros((2, 64), "f4")
            kernels["call_back_parallel"](squares)
            kernels["two_phase"](a, b, c)
            assert (c == a[::-1] * 2 + 1).all()
            return squares

        results = [work(0)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            results += pool.map(work, range(4))
        assert [result.numpy().sum() for result in [*results, work(0)]] == [140] * 6
    """)


@pytest.mark.parametrize("order", ["packrt, tvm_ffi, tvm", "tvm_ffi, tvm, packrt"])
def test_tvm_runs_the_same_file_in_the_same_process(order: str) -> None:
    run_python(f"""
        import {order}
        import numpy as np
        from support import DIGITS, MODERN

        ours_first = {order.startswith("packrt")}
        runtimes = [packrt, tvm_ffi] if ours_first else [tvm_ffi, packrt]
        modules = [runtime.load_module(MODERN / "kernels.so") for runtime in runtimes]
        packrt.register_global_func("demo.square", lambda i: 1)
        tvm_ffi.register_global_func("demo.square", lambda i: 2)
        for runtime, module in 2 * list(zip(runtimes, modules)):
            out = packrt.empty(8, "int32")
            module["call_back_parallel"](out)
            assert set(out.numpy()) == {{1 if runtime is packrt else 2}}

        x = tvm.runtime.tensor(np.random.default_rng(0).random((3, 64), "f4"))
        theirs = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(DIGITS)), tvm.cpu())
        ours = packrt.Model(packrt.load_module(DIGITS))
        np.testing.assert_array_equal(ours["main"](x)[0], theirs["main"](x)[0].numpy())
    """)


def test_no_array_library_is_needed() -> None:
    run_python("""
        import importlib.metadata, pickle, sys
        sys.modules["numpy"] = None
        import packrt

        assert not importlib.metadata.requires("packrt")
        tensor = packrt.empty(2, "int32")
        memoryview(tensor)[1] = 7
        assert memoryview(pickle.loads(pickle.dumps(tensor)))[1] == 7
    """)

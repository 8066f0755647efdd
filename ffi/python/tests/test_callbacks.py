"""Python callables as packed functions, and the GIL."""

import threading
import time
import traceback
import weakref
from collections.abc import Iterator

import numpy as np
import pytest

import packrt

from conftest import Register
from support import placed


@pytest.fixture
def four_threads() -> Iterator[None]:
    before = packrt.thread_count()
    packrt.set_thread_count(4)
    yield
    packrt.set_thread_count(before)


def test_the_forms_of_registering() -> None:
    @packrt.register_global_func("test.named")
    def named() -> int:
        return 1

    @packrt.register_global_func
    def test_bare() -> int:
        return 2

    first = packrt.get_global_func("test.named")
    with pytest.raises(ValueError, match="already registered"):
        packrt.register_global_func("test.named", test_bare)
    packrt.register_global_func("test.named", test_bare, override=True)
    assert (named(), first(), packrt.get_global_func("test.named")()) == (1, 1, 2)
    for name in ("test.named", "test_bare"):
        assert name in packrt.list_global_func_names()
        packrt.remove_global_func(name)
        assert packrt.get_global_func(name, allow_missing=True) is None
    with pytest.raises(ValueError, match="test_bare"):
        packrt.get_global_func("test_bare")
    with pytest.raises(TypeError, match="expected a callable, got int"):
        packrt.register_global_func("test.number", 3)


def test_a_kernel_calls_python(kernels: packrt.Module, register: Register) -> None:
    seen = []

    def observe(tensor: packrt.Tensor, *rest: object) -> None:
        seen.append((tensor, *rest))
        tensor.numpy()[1] = -1

    register("demo.observe", observe)
    array = placed(np.arange(4, dtype="f4"))
    kernels["call_back"](array)
    assert array.tolist() == [0, -1, 2, 3]
    del array
    [(kept, *rest)] = seen
    assert (kept.numpy().tolist(), rest) == ([0, -1, 2, 3], [7, 2.5, "from a kernel"])


@pytest.mark.usefixtures("four_threads")
def test_worker_threads_call_python(kernels: packrt.Module, register: Register) -> None:
    threads = set()

    def square(i: int) -> int:
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return i * i

    register("demo.square", square)
    out = np.zeros(8, "i4")
    kernels["call_back_parallel"](out)
    assert out.tolist() == [i * i for i in range(8)]
    assert threads - {threading.get_ident()}


class UnprintableError(Exception):
    def __str__(self) -> str:
        raise ZeroDivisionError


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("raised", [ValueError("bad 7"), UnprintableError(), KeyboardInterrupt()])
def test_an_exception_comes_back_as_itself(
    kernels: packrt.Module, register: Register, raised: BaseException
) -> None:
    def square(i: int) -> int:
        if i == 7:
            raise raised
        return 0

    register("demo.square", square)
    outer = register("test.outer", lambda: kernels["call_back_parallel"](np.zeros(8, "i4")))
    with pytest.raises(type(raised)) as caught:
        outer()
    assert caught.value is raised
    assert traceback.extract_tb(raised.__traceback__)[-1].name == "square"


def test_an_exception_is_not_kept(kernels: packrt.Module, register: Register) -> None:
    class TrackedError(Exception):
        pass

    def observe(*_: object) -> None:
        raise TrackedError

    register("demo.observe", observe)
    try:
        kernels["call_back"](np.zeros(4, "f4"))
    except TrackedError as error:
        alive = weakref.ref(error)
    assert alive() is None


def test_endless_recursion_is_an_error(register: Register) -> None:
    again = register("test.again", lambda: again())
    with pytest.raises(RecursionError):
        again()


def test_a_result_with_no_runtime_form_is_an_error(register: Register) -> None:
    with pytest.raises(TypeError, match="got set"):
        register("test.set", set)()


def test_a_long_call_lets_other_threads_run(kernels: packrt.Module) -> None:
    a, out = placed(np.ones(6000, "f4")), placed(np.zeros(6000, "f4"))
    worker = threading.Thread(target=kernels["triangular"], args=(a, out))
    worker.start()
    saw_it_half_done = False
    while worker.is_alive():
        saw_it_half_done |= 0 < np.count_nonzero(out) < len(out) - 1
    assert saw_it_half_done

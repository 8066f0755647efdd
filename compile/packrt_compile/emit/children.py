"""Runs LLVM in other processes: on every core, and where it can do no harm by ending one."""

import contextlib
import os
import selectors
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

_MOST_AT_ONCE = 8


class Failed(Exception):
    def __init__(self, number: int, said: str, has_raised: bool) -> None:
        """If the work has not raised an exception, LLVM has given up or the child was killed."""
        super().__init__(" ".join(said.split()) or "the process that compiles it was killed")
        self.number, self.has_raised = number, has_raised


_RAISED = 70
_OF_RESOURCES = OSError, MemoryError


def _start(work: Callable[[], object]) -> tuple[int, int]:
    """Gives the child, and a pipe from its standard error."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        # Python and JAX warn of other threads, but the child needs none of their locks.
        warnings.simplefilter("ignore")
        child = os.fork()
    if not child:
        try:
            os.dup2(writer, 2)
            work()
            os._exit(0)
        except Exception as error:
            os.write(2, str(error).encode())
            os._exit(1 if isinstance(error, _OF_RESOURCES) else _RAISED)
        finally:
            os._exit(1)
    os.close(writer)
    return child, reader


def _run_here(works: Sequence[Callable[[], object]]) -> None:
    for number, work in enumerate(works):
        try:
            work()
        except Exception as error:
            raise Failed(number, str(error), not isinstance(error, _OF_RESOURCES)) from error


def run_all(works: Sequence[Callable[[], object]]) -> None:
    """Windows cannot fork, so there this process does one after another."""
    if not hasattr(os, "fork"):
        return _run_here(works)
    waiting, said = [*enumerate(works)], [b""] * len(works)
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(allowed, _MOST_AT_ONCE)
    with selectors.DefaultSelector() as running:

        def reap(key: selectors.SelectorKey) -> int:
            running.unregister(key.fd)
            os.close(key.fd)
            return os.waitstatus_to_exitcode(os.waitpid(key.data[1], 0)[1])

        try:
            while waiting or running.get_map():
                while waiting and len(running.get_map()) < cores:
                    number, work = waiting.pop(0)
                    child, pipe = _start(work)
                    running.register(pipe, selectors.EVENT_READ, (number, child))
                for key, _ in running.select():
                    number, child = key.data
                    said[number] += (more := os.read(key.fd, 1 << 16))
                    if b"LLVM ERROR" in said[number] and said[number].endswith(b"\n"):
                        os.kill(child, signal.SIGKILL)  # its exit would wait for absent threads
                    if not more and (status := reap(key)):
                        raise Failed(
                            number, said[number].decode(errors="replace"), status == _RAISED
                        )
        finally:
            for key in [*running.get_map().values()]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(key.data[1], signal.SIGKILL)
                reap(key)

"""A model's limits, its options for a call, and loading from bytes."""

import pickle
import threading
import types

import numpy as np
import pytest

import packrt

from support import MODERN, placed

LIBRARY = MODERN / "described.so"


def inputs(batch=1):
    return {"weights": np.full(batch, 2, "float32"), "input.1": np.tile([4, 1], (batch, 1))}


def test_run_takes_a_mapping_and_options():
    model = packrt.Model(packrt.load_module(LIBRARY))
    by_position = {1: inputs()["weights"], 0: inputs()["input.1"]}
    for given in (inputs(), types.MappingProxyType(inputs()), by_position):
        assert model.run(given, timeout=60, function="main", out=None)["total"].item() == 110
    assert model.run(**inputs(), timeout=float("inf"))["total"].item() == 110
    for rows in (placed(np.zeros((1, 2, 2), "float32"), offset) for offset in (0, 4)):
        assert model.run(inputs(), out={"rows": rows})["rows"].data_ptr() == rows.ctypes.data
        assert rows.ravel().tolist() == [8, 80, 2, 20]
    with pytest.raises(packrt.InputError, match='main: expected the inputs.*"timeou"'):
        model.run(inputs(), timeou=1)
    with pytest.raises(TimeoutError):
        model.run(inputs(), timeout=0)


def test_limits_hold_and_are_pickled():
    first = packrt.Model(packrt.load_module(LIBRARY), threads=3, memory_limit=1 << 20)
    for model in (first, pickle.loads(pickle.dumps(first))):
        with pytest.raises(MemoryError, match="memory limit"):
            model.run(inputs(100_000))
        assert model["main"](**inputs())[1].item() == 110
        expected = {"calls": 2, "failures": 1, "threads": 3, "memory_limit": 1 << 20, "in_use": 0}
        assert expected.items() <= model.stats().items()


def test_another_thread_cancels_calls():
    model, cancellation = packrt.Model(packrt.load_module(LIBRARY)), packrt.Cancellation()

    def for_ever():
        threading.Thread(target=cancellation.cancel).start()
        while True:
            model.run(inputs(1000))

    with pytest.raises(packrt.CancelledError):
        cancellation.run(for_ever)
    with pytest.raises(packrt.CancelledError):
        model.run(inputs(), cancellation=cancellation)
    assert packrt.Cancellation(timeout=60).run(model.run, inputs())["total"].item() == 110


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_module_loads_from_bytes(kind):
    module = pickle.loads(pickle.dumps(packrt.load_module(kind(LIBRARY.read_bytes()))))
    assert packrt.Model(module).run(inputs())["total"].item() == 110
    with pytest.raises(ValueError, match="from memory.*truncated"):
        packrt.load_module(kind(LIBRARY.read_bytes()[:999]))

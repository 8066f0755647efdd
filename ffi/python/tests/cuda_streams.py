"""Run by test_devices.py, on the test double of the CUDA driver.

The double does no work until something waits for it, so a missing wait reads old values.
"""

import numpy as np
import pytest

import packrt

from support import LegacyProducer, Producer

default, ours, theirs = packrt.Stream.current("cuda"), packrt.Stream("cuda"), packrt.Stream("cuda")
ones = packrt.tensor(np.ones(4), "cuda")


def being_filled(stream: packrt.Stream) -> packrt.Tensor:
    """Zeros, with a copy of ones waiting on `stream`."""
    tensor = packrt.tensor(np.zeros(4), "cuda")
    with stream:
        tensor.copy_from(ones)
    return tensor


for number, reader, sees in [
    (-1, theirs, 0),
    (theirs.native_handle, theirs, 1),
    (theirs.native_handle, default, 0),
    (None, default, 1),
    (None, theirs, 0),
    (1, default, 1),
    (2, theirs, 1),
]:
    tensor = being_filled(ours)
    with ours:
        capsule = tensor.__dlpack__(stream=number)
    with reader:
        shared = packrt.from_dlpack(capsule)
        assert shared.data_ptr() == tensor.data_ptr() != 0
        assert set(shared.numpy()) == {sees}, (number, reader == default)

with pytest.raises(ValueError, match="for cuda:0, got 0"):
    ones.__dlpack__(stream=0)


class WorksOnTheirs(Producer):
    def __dlpack__(self, **options: object) -> object:
        with theirs:
            return super().__dlpack__(**options)


for stream, number in [(default, 1), (ours, ours.native_handle)]:
    producer = WorksOnTheirs(being_filled(theirs))
    with stream:
        assert set(packrt.from_dlpack(producer).numpy()) == {1}
    assert producer.requests == [{"stream": number, "max_version": (1, 3)}]

assert packrt.from_dlpack(LegacyProducer(ones)).data_ptr() == ones.data_ptr()
print("ordered")

"""What TVM 0.27's unchanged client, and classic TVM's, can do."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax, te

from conftest import FIXTURES, load

MODERN = FIXTURES / "modern"
ARCHITECTURE = os.environ.get("PACKRT_TEST_ARCHITECTURE", "")


def doubling():
    x = te.placeholder((4,))
    function = te.create_prim_func([x, te.compute((4,), lambda at: x[at] * 2)])
    return tvm.tirx.build(function, "llvm")


def test_a_kernel_runs_on_any_architecture(server):
    remote = server.connect()
    kernels, values = load(remote, MODERN / f"kernels{ARCHITECTURE}.so"), np.float32([1, 2, 3])
    x, out = (tvm.runtime.tensor(values, remote.cpu()) for _ in range(2))
    kernels["add_f32"](x, x, out)
    assert out.numpy().tolist() == [2, 4, 6]
    timed = kernels.time_evaluator("add_f32", remote.cpu(), number=3, repeat=4)(x, x, out)
    assert len(timed.results) == 4 and min(timed.results) > 0

    with pytest.raises(Exception, match="TypeError: Mismatched c.dtype"):
        kernels["add_f32"](x, x, tvm.runtime.empty((3,), "int8", remote.cpu()))
    with pytest.raises(AttributeError):
        kernels["absent"]
    kernels["add_f32"](x, out, out)
    assert out.numpy().tolist() == [3, 6, 9]


def test_files_stay_in_the_sessions_folder(server, tmp_path):
    remote, content = server.connect(), bytearray(bytes(range(256)) * 3)
    for name in ("a b;$x.bin", "nested/-c"):
        remote.upload(content, name)
        assert remote.download(name) == content
    assert remote.listdir(".") == "a b;$x.bin,nested,"
    with pytest.raises(Exception, match="nested/-c"):
        server.connect().download("nested/-c")
    remote.remove("nested/-c")
    with pytest.raises(Exception, match="No such file"):
        remote.download("nested/-c")

    outside = tmp_path / "outside"
    outside.write_text("kept")
    for name in (str(outside), "../../../outside", "nested/../../x"):
        for act in (remote.download, remote.remove, remote.load_module):
            with pytest.raises(Exception, match="inside the session's folder"):
                act(name)
        with pytest.raises(Exception, match="inside the session's folder"):
            remote.upload(content, name)
    assert outside.read_text() == "kept"


@pytest.mark.parametrize("kind", ["cpu", "opencl", "vulkan"])
def test_tensors_of_any_size_and_type(server, kind):
    remote = server.connect()
    device, draw = remote.device(kind), np.random.default_rng(0)
    assert device.exist and not remote.cl(9).exist
    for shape, dtype in [((), "int64"), ((0, 3), "float32"), ((5, 3), "bool"), ((7,), "float16")]:
        values = draw.integers(0, 2, shape).astype(dtype)
        first = tvm.runtime.tensor(values, device)
        np.testing.assert_array_equal(first.copyto(device).numpy(), values, strict=True)
    large = draw.integers(0, 2**62, (300 if kind == "cpu" else 40) << 17)
    np.testing.assert_array_equal(tvm.runtime.tensor(large, device).numpy(), large)
    with pytest.raises(Exception, match="MemoryError"):
        tvm.runtime.empty((2**55,), "uint8", device)


@pytest.mark.parametrize("kind", ["opencl", "vulkan"])
def test_a_device_runs_kernels_and_tells_its_attributes(server, kind):
    remote = server.connect()
    device = remote.device(kind)
    assert device.max_threads_per_block >= 64 and device.device_name
    kernel = load(remote, FIXTURES / "gpu" / kind / "vadd.so")["main"]
    a, b, expected = (np.load(FIXTURES / f"gpu/data/vadd.{it}.npy") for it in ("in0", "in1", "out"))
    args = [tvm.runtime.tensor(it, device) for it in (a, b, expected * 0)]
    stream = device.create_raw_stream()
    device.set_raw_stream(stream)
    kernel(*args)
    device.sync(stream)
    device.set_raw_stream(0)
    device.free_raw_stream(stream)
    np.testing.assert_allclose(args[2].numpy(), expected)


def test_values_of_every_kind(server):
    remote = server.connect()
    copy = remote.get_function("vm.builtin.copy")
    for value in (None, -5, True, 0.25, "", "naïve", "a longer string", b"", b"\0\xff" * 9):
        assert copy(value) == value and isinstance(copy(value), type(value))
    assert copy(tvm.DataType("bfloat16")) == "bfloat16"
    pair = remote.get_function("ffi.Array")(7, "seven")
    assert remote.get_function("ffi.ArrayGetItem")(pair, 1) == "seven"


def test_a_relax_virtual_machine(server):
    remote = server.connect()
    digits = load(remote, FIXTURES.parents[1] / "examples/assets/digits.so")
    machine, images = relax.VirtualMachine(digits, remote.cpu()), np.ones((2, 64), "float32")
    local = relax.VirtualMachine(
        tvm.runtime.load_module(str(FIXTURES.parents[1] / "examples/assets/digits.so")), tvm.cpu()
    )
    expected = local["main"](tvm.runtime.tensor(images))

    x = tvm.runtime.tensor(images, remote.cpu())
    machine.set_input("main", x)
    machine.invoke_stateful("main")
    for ours, theirs in zip(machine.get_outputs("main"), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    machine.save_function("main", "saved", x, include_return=False)
    assert machine.time_evaluator("saved", remote.cpu(), number=2)().mean > 0


@pytest.mark.parametrize("name", ["double.o", "-x y.TAR"])
def test_objects_and_archives_are_linked(start, tmp_path, name):
    path = tmp_path / name.lower()
    kernel = doubling()
    (kernel.write_to_file if name.endswith(".o") else kernel.export_library)(str(path))
    path = path.rename(tmp_path / name)
    remote = start().connect()
    x, out = (tvm.runtime.tensor(np.ones(4, "float32"), remote.cpu()) for _ in range(2))
    load(remote, path)(x, out)
    assert out.numpy().tolist() == [2] * 4
    assert remote.download_linked_module(name)[:4] == b"\x7fELF"

    with pytest.raises(Exception, match="needs a C compiler"):
        load(start(CC=str(tmp_path / "absent")).connect(), path)
    path.write_bytes(b"damaged" * 100)
    with pytest.raises(Exception, match="failed"):
        load(remote, path)


def test_classic_tvms_client(server):
    script = Path(__file__).with_name("classic_client.py")
    start = ["bash", "-c", '. "$0/env.sh"; exec python "$@"', os.environ["PACKRT_TEST_CLASSIC"]]
    subprocess.run([*start, script, str(server.port), FIXTURES / "classic"], check=True)


def test_a_first_request_that_both_generations_write_alike(server):
    remote = server.connect()
    remote.cpu().sync()
    assert remote.get_function("vm.builtin.copy")("text") == "text"
    remote = server.connect()
    assert remote.cl().create_raw_stream()
    assert remote.get_function("vm.builtin.copy")("text") == "text"


def test_the_manual(server, monkeypatch, capsys):
    page = (FIXTURES.parents[1] / "docs/rpc.md").read_text()
    monkeypatch.chdir(MODERN)
    exec(page.split("```python")[1].split("```")[0].replace("9090", str(server.port)), {})
    assert capsys.readouterr().out == "[2. 2. 2.]\n"


def test_sessions_draw_their_own_random_numbers(server):
    def draw():
        remote = server.connect()
        out = tvm.runtime.empty((100,), "float64", remote.cpu())
        remote.get_function("tvm.contrib.random.uniform")(0, 1, out)
        return set(out.numpy())

    assert not draw() & draw()

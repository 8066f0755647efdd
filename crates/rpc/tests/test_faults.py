"""Each fault ends its own session, and leaves no process or file."""

import contextlib
import os
import random
import shlex
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from tvm import rpc

from conftest import load, until

MAGIC = 0xFF271


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True
    )
    return library


@pytest.fixture
def server(start):
    """Another session is open throughout, and must not notice."""
    server = start()
    bystander = server.connect()
    bystander.upload(bytearray(b"mine"), "file")
    yield server
    until(lambda: len(server.descendants()) == len(list(server.temporary.iterdir())) == 1)
    assert bystander.download("file") == b"mine"
    del bystander
    until(server.is_idle)


def has_ended(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(runs, processes))


@pytest.mark.parametrize(("kernel", "words"), [("crash", "signal 11"), ("quit", "failed")])
def test_a_kernel_that_dies_on_any_architecture(server, faults, kernel, words):
    with pytest.raises(Exception, match=words):
        load(server.connect(), faults)[kernel]()


def test_a_timeout(server, faults):
    with pytest.raises(Exception, match="RPCSessionTimeoutError"):
        load(server.connect(session_timeout=1), faults)["hang"]()


def hanging_client(server, faults):
    """A client whose kernel has started a second process, and those two."""
    earlier = set(server.descendants())
    script = f"""
from tvm import rpc
remote = rpc.connect("127.0.0.1", {server.port})
remote.upload({str(faults)!r})
remote.load_module("faults.so")["hang"]()
"""
    client = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
    until(lambda: len(server.descendants()) == len(earlier) + 2)
    return client, set(server.descendants()) - earlier


def test_a_client_that_vanishes_during_a_call(server, faults):
    client, processes = hanging_client(server, faults)
    client.kill()
    client.communicate()
    until(lambda: has_ended(processes))


def test_sigterm_ends_the_sessions(start, faults):
    server = start()
    client, processes = hanging_client(server, faults)
    server.stop()
    assert "the server is stopping" in client.communicate()[1]
    until(lambda: has_ended(processes))
    assert "session{peer=127.0.0.1" in server.log.read_text()


def packet(code, body):
    return struct.pack("<Qi", 4 + len(body), code) + body


def open_session(server):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(struct.pack("<ii", MAGIC, 7) + b"client:")
    assert connection.recv(15, socket.MSG_WAITALL) == struct.pack("<ii", MAGIC, 7) + b"server:"
    return connection


def wait_until_closed(connection):
    """The socket's timeout fails the test if the server keeps it open."""
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_bytes_that_are_not_the_protocol(server):
    with socket.create_connection(("127.0.0.1", server.port)) as silent:
        for greeting in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("<ii", MAGIC, 2**31 - 1)):
            with socket.create_connection(("127.0.0.1", server.port), timeout=5) as connection:
                connection.sendall(greeting)
                wait_until_closed(connection)
        silent.sendall(struct.pack("<h", 0xF271 - 2**16))
        assert server.connect().cpu().exist

    draw = random.Random(0)
    requests = [packet(99, b""), struct.pack("<Qi", 2**63, 9), packet(9, struct.pack("<i", 2**30))]
    requests += [packet(code, draw.randbytes(40)) for code in (2, 3, 6, 7, 9, 17)]
    for request in requests:
        with open_session(server) as connection:
            connection.sendall(request)
            wait_until_closed(connection)
    assert "expected a packet of at most" in server.log.read_text()


def test_a_wrong_handle_is_only_an_error(server):
    with open_session(server) as connection:
        for _ in range(2):
            connection.sendall(packet(3, struct.pack("<Qii", 1234, 1, 0)))
            assert b"no object of this session has the handle 1234" in connection.recv(4096)


def test_keys_and_options(start):
    server = start("--key=pi4")
    assert server.connect(key="pi4").cpu().exist
    with pytest.raises(Exception, match="cannot find server that matches key"):
        server.connect(key="other")
    assert "any code" not in server.log.read_text()

    command = [*shlex.split(os.environ["PACKRT_TEST_COMMAND"]), "serve"]
    for options, words in [
        ([f"--port={server.port}"], f"listening on 127.0.0.1:{server.port}"),
        (["--port=0", "--key=two words"], "one word"),
        (["--port=0", "--key=k", "--tracker=localhost"], "HOST:PORT"),
    ]:
        done = subprocess.run(command + options, capture_output=True, text=True, timeout=20)
        assert done.returncode == 1 and words in done.stderr


def test_it_warns_when_others_can_connect():
    # In a network of its own, "every address" reaches nobody.
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        *shlex.split(os.environ["PACKRT_TEST_COMMAND"]),
    ]
    with subprocess.Popen(
        [*command, "serve", "--host=0.0.0.0"], stderr=subprocess.PIPE, text=True
    ) as server:
        lines = server.stderr.readline() + server.stderr.readline()
        server.terminate()
    assert "can run any code as this user" in lines


def test_it_outlives_its_terminal_under_nohup():
    command = ["nohup", *shlex.split(os.environ["PACKRT_TEST_COMMAND"]), "serve", "--port=0"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            server.stderr.close()
            server.send_signal(signal.SIGHUP)
            for _ in range(2):
                assert rpc.connect("127.0.0.1", port).get_function("vm.builtin.copy")(1) == 1
        finally:
            server.terminate()
    assert server.returncode == 0

"""A `packrt serve` on loopback for each test, which must leave nothing behind."""

import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from tvm import rpc

ROOT = Path(__file__).resolve().parents[3]
FIXTURES = ROOT / "tests/fixtures"


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return outcome


class Server:
    def __init__(self, folder, options, variables):
        self.temporary, self.log = folder / "tmp", folder / "log"
        self.temporary.mkdir(parents=True)
        command = [*shlex.split(os.environ["PACKRT_TEST_COMMAND"]), "serve", "--port=0", *options]
        environment = {**os.environ, "TMPDIR": str(self.temporary), **variables}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment)
        self.port = int(
            until(lambda: re.search(r"listening on \S+:(\d+)\n", self.log.read_text()))[1]
        )

    def connect(self, **options):
        return rpc.connect("127.0.0.1", self.port, **options)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def is_idle(self):
        return not self.descendants() and not list(self.temporary.iterdir())

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0
        assert not list(self.temporary.iterdir())
        assert "panicked" not in self.log.read_text()


@pytest.fixture
def start(tmp_path):
    servers = []

    def start(*options, **variables):
        servers.append(Server(tmp_path / f"server{len(servers)}", options, variables))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(start):
    return start()


def load(remote, path):
    remote.upload(str(path))
    return remote.load_module(Path(path).name)

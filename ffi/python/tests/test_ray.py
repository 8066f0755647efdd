"""The Ray example, on a cluster that can reach nothing but itself."""

import os
import subprocess
import sys
import tempfile

from support import ROOT, TESTS

# Ray probes outside addresses, so it gets a network with only loopback. The process namespace
# ends all of its processes with the script.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# What `ip link set lo up` does: SIOCSIFFLAGS, with IFF_UP.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_inference_survives_a_killed_worker() -> None:
    path = [str(ROOT / "examples/python"), os.environ.get("PYTHONPATH", "")]
    script = [sys.executable, TESTS / "ray_cluster.py"]
    # Ray leaves files in both folders. The path must be short, as it will hold Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        settings = {"HOME": folder, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        done = subprocess.run(
            [*ISOLATE, sys.executable, "-c", LOOPBACK_UP, *script],
            env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(path)},
            capture_output=True,
            text=True,
            timeout=220,
            check=False,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1000 of 1000 images" in done.stdout
    assert "survived" in done.stdout
    assert "generated" in done.stdout

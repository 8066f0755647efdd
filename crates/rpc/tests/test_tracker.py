"""With TVM's own tracker, and under its tuner."""

import pytest
import tvm
from tvm import rpc, te
from tvm.rpc.tracker import Tracker
from tvm.s_tir import meta_schedule

from conftest import until

LOOPBACK = "127.0.0.1"


@pytest.fixture
def tracker():
    tracker = Tracker(LOOPBACK, 19190, 19290, silent=True)
    yield tracker
    tracker.terminate()


def free(port):
    return rpc.connect_tracker(LOOPBACK, port).summary()["queue_info"].get("board", {}).get("free")


def test_sessions_come_one_at_a_time_and_survive_a_restart(start, tracker):
    port = tracker.port
    server = start("--key=board", f"--tracker={LOOPBACK}:{port}")
    for _ in range(2):
        remote = rpc.connect_tracker(LOOPBACK, port).request("board", session_timeout=60)
        assert remote.get_function("vm.builtin.copy")(1) == 1 and free(port) == 0
        del remote
        until(lambda: free(port) == 1)
    with pytest.raises(Exception, match="cannot find server"):
        server.connect(key="board")

    tracker.terminate()
    until(lambda: "will be tried again" in server.log.read_text())
    again = Tracker(LOOPBACK, port, port + 1, silent=True)
    try:
        assert rpc.connect_tracker(LOOPBACK, port).request("board").cpu().exist
    finally:
        again.terminate()


def test_meta_schedule_tunes_a_matrix_product(start, tracker, tmp_path):
    start("--key=board", f"--tracker={LOOPBACK}:{tracker.port}")
    a, b, k = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
    product = te.compute((64, 64), lambda row, column: te.sum(a[row, k] * b[k, column], k))
    runner = meta_schedule.runner.RPCRunner(
        meta_schedule.runner.RPCConfig(LOOPBACK, tracker.port, "board", session_timeout_sec=60),
        meta_schedule.runner.EvaluatorConfig(2, 2, min_repeat_ms=1, enable_cpu_cache_flush=True),
        max_workers=1,
    )
    database = meta_schedule.tune_tir(
        te.create_prim_func([a, b, product]),
        tvm.target.Target({"kind": "llvm", "num-cores": 2}),
        str(tmp_path / "tuning"),
        max_trials_global=4,
        builder=meta_schedule.builder.LocalBuilder(max_workers=1, timeout_sec=120),
        runner=runner,
        cost_model="random",
        strategy="replay-trace",
        seed=0,
    )
    seconds = [
        float(time) for record in database.get_all_tuning_records() for time in record.run_secs
    ]
    # A run that failed is recorded as 1e10 seconds.
    assert len(seconds) == 8 and all(0 < time < 1 for time in seconds)

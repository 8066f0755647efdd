"""Run by test_ray.py: starts two Ray nodes, and kills a worker that has batches outstanding."""

import os
import signal
import socket

import numpy as np
import ray
import ray_generation
import ray_inference
from ray.cluster_utils import Cluster

import packrt

from support import CHAT, DIGITS


def whereabouts(_: object) -> tuple[str, int]:
    return ray.get_runtime_context().get_node_id(), os.getpid()


def survive_a_kill() -> None:
    model = packrt.Model(packrt.load_module(DIGITS))
    pool = ray_inference.Pool(model, 2)

    def locate() -> list[tuple[str, int]]:
        # The function is sent by value, as this script is not importable.
        return ray.get([worker.__ray_call__.remote(whereabouts) for worker in pool.workers])

    (first_node, _), (second_node, victim) = locate()
    assert first_node != second_node
    # Batches this large go through the object store, out of band.
    images = np.random.default_rng(0).random((12, 2000, 64), "f4")
    # While it is stopped, the worker cannot finish its share before it is killed.
    os.kill(victim, signal.SIGSTOP)
    pending = pool.submit(map(packrt.from_dlpack, images))
    ray.get(pending[0])
    os.kill(victim, signal.SIGKILL)
    for batch, (scores, digits) in zip(images, ray.get(pending), strict=True):
        want_scores, want_digits = model["main"](batch)
        np.testing.assert_array_equal(scores.numpy(), want_scores.numpy())
        np.testing.assert_array_equal(digits.numpy(), want_digits.numpy())
    assert locate()[1][1] != victim
    print("survived")


def generate_on_replicas() -> None:
    prompts, model = [f"Question {number}" for number in range(12)], packrt.LanguageModel(CHAT)
    replies = ray_generation.ask(ray_generation.start(CHAT, 2), prompts, seed=1, max_tokens=20)
    assert replies == ["".join(model.generate(one, seed=1, max_tokens=20)) for one in prompts]
    print("generated")


def main() -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"refusing to start Ray beside {interfaces}"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    head = {**node, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**node)
        os.environ["RAY_ADDRESS"] = cluster.address
        ray_inference.main()
        generate_on_replicas()
        survive_a_kill()
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()

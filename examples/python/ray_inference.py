"""Shard batch inference over Ray actors.

The model travels by content, so the nodes need `packrt` but not the model's file. Set RAY_ADDRESS
to join a cluster; otherwise Ray starts one on this machine.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import ray

import packrt

ASSETS = Path(__file__).resolve().parents[1] / "assets"


class Worker:
    def __init__(self, model: packrt.Model) -> None:
        # Ray has reserved one core for this actor.
        packrt.set_thread_count(1)
        self.main = model["main"]

    def predict(self, batch: packrt.Tensor) -> Any:
        return self.main(batch)


class Pool:
    """Workers that Ray restarts if they die. A call changes nothing, so it may be repeated."""

    def __init__(self, model: packrt.Model, count: int) -> None:
        # A restarted worker fetches the model again, so this reference must outlive the workers.
        self.model = ray.put(model)
        actor = ray.remote(Worker).options(num_cpus=1, max_restarts=3, max_task_retries=3)
        self.workers = [actor.remote(self.model) for _ in range(count)]

    def submit(self, batches: Iterable[packrt.Tensor]) -> list[Any]:
        """Deal the batches out in turn. The futures are in the batches' order."""
        turns = zip(itertools.cycle(self.workers), batches)
        return [worker.predict.remote(batch) for worker, batch in turns]


def main() -> None:
    ray.init()
    rows = np.tile(np.loadtxt(ASSETS / "digits.txt", "float32"), (100, 1))
    labels, images = rows[:, 0], rows[:, 1:] / 16

    pool = Pool(packrt.Model(packrt.load_module(ASSETS / "digits.so")), count=2)
    results = ray.get(pool.submit(map(packrt.from_dlpack, np.array_split(images, 8))))
    digits = np.concatenate([digits.numpy() for _, digits in results])
    print(f"{(digits == labels).sum()} of {len(labels)} images were read correctly")


if __name__ == "__main__":
    main()

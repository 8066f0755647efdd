"""Serve a language model from several Ray actors: ray_generation.py FOLDER PROMPT...

Every node must find the model's folder at that path. Set RAY_ADDRESS to join a cluster; otherwise
Ray starts one on this machine.
"""

import itertools
import sys
from pathlib import Path
from typing import Any

import ray

import packrt


class Replica:
    def __init__(self, folder: Path) -> None:
        # Ray has reserved one core for this actor.
        packrt.set_thread_count(1)
        self.model = packrt.LanguageModel(folder)

    def reply(self, prompt: str, **sampling: Any) -> str:
        return "".join(self.model.generate(prompt, **sampling))


def start(folder: Path, count: int) -> list[Any]:
    """Each replica takes eight requests at a time, on threads whose steps packrt batches."""
    options = {"num_cpus": 1, "max_concurrency": 8, "max_restarts": 3, "max_task_retries": 3}
    actor = ray.remote(Replica).options(**options)
    return [actor.remote(folder.resolve()) for _ in range(count)]


def ask(replicas: list[Any], prompts: list[str], **sampling: Any) -> list[str]:
    turns = zip(itertools.cycle(replicas), prompts)
    return list(ray.get([replica.reply.remote(prompt, **sampling) for replica, prompt in turns]))


if __name__ == "__main__":
    ray.init()
    for reply in ask(start(Path(sys.argv[1]), count=2), sys.argv[2:], max_tokens=64):
        print(reply)

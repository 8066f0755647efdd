"""One model's latency over PyTorch's best, in float16: latency.py DEVICE full|tiny MODEL

Each call is waited for, and its input is on the GPU. Each token is read by the host.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch._inductor.config
import transformers

import packrt

import architectures
import compiled
import report
import timing
from products import BATCHES

Measure = Callable[[], float]
Step = Callable[[], Any]

TITLES = {"minilm": "MiniLM", "bert": "BERT-base", "resnet": "ResNet-50", "smollm2": "SmolLM2-135M"}
# Each with the ratio that is aimed for, at a batch of one and at a large one.
TARGETS = {
    "minilm": ((0.8, 0.5), None),
    "bert": ((0.8, 0.5), (1.3, 1.0)),
    "resnet": ((0.8, 0.5), (1.3, 1.0)),
    "smollm2": ((0.5, 0.5),),
}
PROMPT, REPLY = 16, {"full": 64, "tiny": 3}


def as_graph(step: Step, peer: torch.device) -> Step:
    if peer.type == "cpu":
        return step
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(2):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def compiled_graph(function: Any, peer: torch.device, *inputs: torch.Tensor) -> Step:
    """This is quicker than the mode `reduce-overhead`. Freezing folds norms into the weights."""
    torch.compiler.reset()
    backend = "eager" if peer.type == "cpu" else "inductor"
    with torch._inductor.config.patch(freezing=True):
        made = torch.compile(function, backend=backend, dynamic=False)
        return as_graph(partial(made, *inputs), peer)


def of_network(own: compiled.Network, model: Any, peer: torch.device, batch: int) -> list[Measure]:
    given = own.input([batch, *own.facts["cases"][0][1:]])
    x = torch.from_numpy(given).to(peer)
    if x.ndim == 4:
        x = x.half().contiguous(memory_format=torch.channels_last)
    call = partial(own.model["main"], packrt.tensor(given, own.device))
    timed = partial(timing.seconds, wait=timing.waiting_for(peer))
    return [
        lambda: timing.seconds(call, own.device.synchronize),
        lambda: timed(partial(model, x)),
        lambda: timed(as_graph(partial(model, x), peer)),
        lambda: timed(compiled_graph(model, peer, x)),
    ]


def of_tokens(own: compiled.Language, model: Any, peer: torch.device, reply: int) -> list[Measure]:
    prompt = torch.from_numpy(compiled.tokens(0, 1, PROMPT)).to(peer)
    token = prompt[:, :1].clone()

    def each_token(generate: Callable[[int], object]) -> float:
        """The difference between two lengths leaves the prompt out."""

        def once(count: int) -> float:
            started = time.perf_counter()
            generate(count)
            return time.perf_counter() - started

        return median([once(1 + reply) - once(1) for _ in range(7)][2:]) / reply

    def by_hand(prepare: Callable[[Step], Step]) -> float:
        """`generate` would add the cost of its own loop."""
        cache = transformers.StaticCache(config=model.config, max_cache_len=128)

        def advance(given: torch.Tensor) -> None:
            logits = model(input_ids=given, past_key_values=cache, use_cache=True).logits
            token.copy_(logits[:, -1:].argmax(-1))

        def generate(step: Step, count: int) -> list[int]:
            cache.reset()
            advance(prompt)
            return [(step(), int(token))[1] for _ in range(count)]

        generate(plain := partial(advance, token), 1)
        return each_token(partial(generate, prepare(plain)))

    torch._dynamo.mark_static_address(token)
    return [
        lambda: each_token(partial(own.reply, PROMPT)),
        lambda: by_hand(lambda step: step),
        lambda: by_hand(partial(as_graph, peer=peer)),
        lambda: by_hand(partial(compiled_graph, peer=peer)),
    ]


def compare(case: str, measures: list[Measure], target: tuple[float, float] | None) -> None:
    report.cells(case)
    times = {}
    for side, measure in enumerate(measures):
        with report.attempt():
            times[side] = measure()
            report.cells(f"{times[side] * 1e3:.3f}")
    if (own := times.pop(0, None)) is None or not times:
        return report.row("", "")
    ratio = own / min(times.values())
    if target is None:
        return report.row(f"{ratio:.2f}", "none")
    aim = f", aiming for {target[1]}" * (target[1] < target[0])
    verdict = "met" if ratio <= target[0] else "**missed**"
    return report.row(f"{ratio:.2f}", f"{target[0]}{aim}: {verdict}")


def peer_model(size: str, name: str, peer: torch.device) -> Any:
    model = architectures.build(size, name)
    if name in ("bert", "minilm"):
        # While it is traced, Transformers makes up a mask that rules out the quick kernels. It
        # makes none for an attention whose name it does not know.
        usual = transformers.AttentionInterface()["sdpa"]
        transformers.AttentionInterface.register("unmasked", usual)
        model.model.config._attn_implementation = "unmasked"
    return model.to(peer, torch.half, memory_format=torch.channels_last)


def main(device: str, size: str, name: str) -> None:
    peer, own = timing.peer_of(device, size), compiled.load(compiled.MODELS / size / name, device)
    model = peer_model(size, name, peer)
    title = f"{device}: milliseconds for {TITLES[name]} in float16, {size} size"
    peers = "eager", "CUDA graph", "torch.compile and a graph"
    report.table(title, "Case", "packrt", *peers, "packrt over the best", "Target")
    if isinstance(own, compiled.Language):
        compare("a token", of_tokens(own, model, peer, REPLY[size]), TARGETS[name][0])
    else:
        for batch, target in zip(BATCHES[size], TARGETS[name], strict=True):
            case = " x ".join(map(str, [batch, *own.facts["cases"][0][1:]]))
            compare(case, of_network(own, model, peer, batch), target)
    report.finish()


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])

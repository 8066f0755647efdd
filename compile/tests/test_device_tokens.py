"""Generating on a GPU: one graph for each step, and a token from a summary of the logits."""

import numpy as np
import torch

import packrt
import packrt_compile

from language import make, save
from test_cuda_graphs import count_calls, run_alone
from test_gpu_kernels import on_double  # noqa: F401


def generating():
    model, want = packrt.LanguageModel("out", "cuda"), np.load("greedy.npy").tolist()

    def generate(count, **settings):
        """The tokens, and how many graphs, launches, uploads and downloads they took."""
        reply = model.generate([5, 6, 7], max_tokens=count, **settings)
        counts = count_calls(lambda: list(reply), "GraphLaunch", "LaunchKernel", "HtoD", "DtoH")
        return reply.tokens, np.array(counts)

    def on_host(_tokens, _logits):
        pass

    # These reach a second page, with the same graph.
    assert generate(len(want), temperature=0)[0] == want
    [(_, shorter), (_, longer)] = (generate(count, temperature=0) for count in (2, 18))
    # Up go the token and the indices. Back come the check of the token and the summary.
    assert (longer - shorter).tolist() == [16 * count for count in (1, 3, 2, 2)], longer - shorter

    undecided = []
    for settings in {}, {"top_k": 5}, {"top_k": 200}, {"top_p": 0.3}:
        settings |= {"temperature": 0.6, "seed": 1}
        tokens, counts = generate(10, **settings)
        on_the_host, others = generate(10, adjust_logits=on_host, **settings)
        assert tokens == on_the_host
        undecided.append(counts[3] - others[3])
    assert undecided[1] == 0 and 0 < undecided[0] < 10, undecided


def test_steps_are_replayed_and_tokens_are_those_of_the_host(tmp_path, on_double):  # noqa: F811
    source = make("llama", num_hidden_layers=1, vocab_size=5000, hidden_size=32)
    want = source.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=18)[0, 3:]
    np.save(tmp_path / "greedy.npy", want.numpy())
    packrt_compile.compile(save(source, tmp_path), tmp_path / "out", target="cuda", check=False)
    run_alone(on_double, generating)

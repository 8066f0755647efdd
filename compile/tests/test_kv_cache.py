"""The paged cache under a compiled model, against TVM's runtime and Transformers."""

import random

import numpy as np
import pytest

import packrt

from language import VOCABULARY, compile_model, drive, logits_of, make
from support import GPU

DEVICES = ["cpu", GPU]


@pytest.fixture(scope="module")
def model():
    return make("llama")


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    targets = {"cpu": None, GPU: GPU}
    return {name: compile_model(model, root, name, target=targets[name]) for name in DEVICES}


def close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-3, equal_nan=False)


def call(driver, name, *arguments):
    family = (
        "kv_state"
        if name.endswith(("_sequence", "popn", "forward", "clear"))
        else "attention_kv_cache"
    )
    return driver.builtin(f"{family}_{name}", driver.cache, *arguments)


class Twins:
    """Does each operation on TVM's runtime and on ours."""

    def __init__(self, folders, device, seed, slides=False):
        self.theirs = drive(folders["cpu"], slides=slides)
        self.ours = drive(folders[device], device, slides=slides)
        self.random = random.Random(seed)

    def call(self, name, *arguments):
        want = call(self.theirs, name, *arguments)
        assert call(self.ours, name, *arguments) == want
        return want

    def tokens(self, most, least=1):
        return self.random.choices(range(VOCABULARY), k=self.random.randint(least, most))

    def some(self, ids):
        return self.random.sample(sorted(ids), self.random.randint(1, min(len(ids), 4)))

    def forward(self, name, batch, *tree):
        got = self.ours.forward(name, batch, *tree)
        close(got, self.theirs.forward(name, batch, *tree))
        return got


def path_to(leaf, parents):
    return [*path_to(parents[leaf], parents), leaf] if leaf >= 0 else []


@pytest.mark.parametrize(("device", "seed"), [*(("cpu", seed) for seed in range(8)), (GPU, 8)])
def test_random_operations(folders, model, device, seed):
    twins, texts, done = Twins(folders, device, seed), {}, set()
    choose = twins.random
    for new in range(120):
        kind = choose.choice("add fork fork pop remove prefill prefill decode verify tree".split())
        one = choose.choice(sorted(texts)) if texts else None
        if one is None or kind == "add":
            twins.call("add_sequence", new)
            texts[new] = []
        elif kind == "fork":
            length = len(texts[one])
            at = choose.choice([-1, choose.randint(0, length), length // 16 * 16])
            twins.call("fork_sequence", one, new, at)
            texts[new] = texts[one][: length if at < 0 else at]
        elif kind == "pop":
            count = choose.randint(0, len(texts[one]))
            twins.call("popn", one, count)
            texts[one] = texts[one][: len(texts[one]) - count]
        elif kind == "remove" or len(texts) > 6:
            twins.call("remove_sequence", one)
            del texts[one]
        elif kind == "tree":
            batch = {i: twins.tokens(12, 3) for i in twins.some(texts)}
            trees = [
                [-1, 0, 0, *(choose.randrange(-1, n) for n in range(3, len(t)))]
                for t in batch.values()
            ]
            twins.forward("batch_verify", batch, [parent for tree in trees for parent in tree])
            leaves = [choose.randrange(-1, len(tree)) for tree in trees]
            twins.call("commit_accepted_token_tree_nodes", [*batch], leaves)
            for (i, tokens), tree, leaf in zip(batch.items(), trees, leaves, strict=True):
                texts[i] = texts[i] + [tokens[node] for node in path_to(leaf, tree)]
        else:
            batch = {i: twins.tokens(1 if kind == "decode" else 40) for i in twins.some(texts)}
            last = twins.forward(f"batch_{kind}", batch)[-1]
            texts |= {i: texts[i] + tokens for i, tokens in batch.items()}
            close(last, logits_of(model, texts[[*batch][-1]])[-1])
        done.add(kind)
        assert twins.call("get_total_sequence_length") == sum(map(len, texts.values()))
    assert len(done) == 8
    for one, text in texts.items():
        assert twins.call("get_sequence_length", one) == len(text)
        twins.call("remove_sequence", one)
    assert twins.call("empty")
    assert twins.call("get_num_available_pages") == 129


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(("cpu", seed) for seed in range(6)),
        (GPU, 6),
    ],
)
def test_random_windows(folders, device, seed):
    twins = Twins(folders, device, seed, slides=True)
    choose = twins.random
    twins.call("add_sequence", 0)
    twins.forward("batch_prefill", {0: twins.tokens(40, 33)})
    for one in range(1, 5):
        window = choose.randint(34, 70)
        twins.call("fork_sequence", 0, one, choose.choice([0, choose.randint(0, 33)]))
        twins.call("enable_sliding_window_for_seq", one, window, choose.choice([0, 4, 16, 21]))
    for _ in range(40):
        kind = choose.choice(["decode", "verify"])
        ids = twins.some(range(1, 5))
        twins.forward(
            f"batch_{kind}",
            {i: twins.tokens(1 if kind == "decode" else 160 // len(ids)) for i in ids},
        )
        twins.call("get_total_sequence_length")
        twins.call("get_num_available_pages")
    twins.forward("batch_decode", {0: [1]})


@pytest.mark.parametrize(
    ("device", "heads"),
    [("cpu", 16), ("cpu", 10), (GPU, 10), pytest.param(GPU, 80, marks=pytest.mark.deep)],
)
def test_windows_and_trees_against_transformers(tmp_path, device, heads):
    """With one layer, a token's key does not depend on the tokens that a window has dropped."""
    model, text = make("llama", num_hidden_layers=1, head_dim=heads), [*range(2, 92)]
    target = None if device == "cpu" else device
    driver = drive(folder := compile_model(model, tmp_path, target=target), device, slides=True)
    for sequence in (0, 1):
        call(driver, "add_sequence", sequence)
    call(driver, "enable_sliding_window_for_seq", 0, 40, 4)
    got = driver.forward("batch_verify", {0: text[:70], 1: text[:5]})
    close(got, np.concatenate([logits_of(model, text[:n]) for n in (70, 5)]))
    got = driver.forward("batch_verify", {0: text[70:89]})
    close(got, logits_of(model, text[:4] + text[34:89])[40:])
    got = driver.forward("batch_decode", {0: text[89:]})
    close(got[0], logits_of(model, text[:4] + text[53:])[-1])
    driver = drive(folder, device)
    call(driver, "add_sequence", 1)
    driver.forward("batch_prefill", {1: text[:5]})
    tokens, parents = [7, 8, 9, 10], [-1, 0, 0, 2]
    for node, row in enumerate(driver.forward("batch_verify", {1: tokens}, parents)):
        close(row, logits_of(model, text[:5] + [tokens[n] for n in path_to(node, parents)])[-1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_tree_grows_over_several_steps(folders, model, device):
    driver, prompt = drive(folders[device], device), list(range(30))
    call(driver, "add_sequence", 0)
    driver.forward("batch_prefill", {0: prompt})
    tokens, parents = [7, 8, 9, 10, 11, 12], [-1, 0, 0, 2, 1, 3]
    for step in (slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 6)):
        got = driver.forward("batch_verify", {0: tokens[step]}, parents[step])
        for row, node in zip(got, range(6)[step], strict=True):
            close(row, logits_of(model, prompt + [tokens[n] for n in path_to(node, parents)])[-1])
    call(driver, "commit_accepted_token_tree_nodes", [0], [5])
    want = logits_of(model, [*prompt, 7, 9, 10, 12, 13])[-1]
    close(driver.forward("batch_decode", {0: [13]})[0], want)


@pytest.mark.parametrize("device", [None, *DEVICES])
def test_the_entry_points_for_one_sequence(folders, model, device):
    driver, text = drive(folders[device or "cpu"], device), list(range(21))
    call(driver, "add_sequence", 0)
    got = [driver.forward("prefill", {0: text[:20]}), driver.forward("decode", {0: text[20:]})]
    close(np.concatenate(got), logits_of(model, text)[19:])


@pytest.mark.parametrize("device", [GPU])
def test_several_blocks_share_a_long_sequence(folders, model, device):
    """Some of them get none of the short one's keys."""
    driver, texts = drive(folders[device], device), {0: [n % 50 for n in range(1100)], 1: [3, 4]}
    for number, text in texts.items():
        call(driver, "add_sequence", number)
        for first in range(0, len(text) - 1, 64):
            driver.forward("prefill", {number: text[:-1][first : first + 64]})
    got = driver.forward("batch_decode", {number: text[-1:] for number, text in texts.items()})
    close(got, [logits_of(model, text)[-1] for text in texts.values()])


def test_a_window_can_be_rolled_back(folders):
    def last_logits(detour):
        driver = drive(folders["cpu"], "cpu", slides=True)
        call(driver, "add_sequence", 0)
        call(driver, "enable_sliding_window_for_seq", 0, 40, 4)
        driver.forward("batch_prefill", {0: [*range(90), *detour]})
        call(driver, "popn", 0, 20)
        assert call(driver, "get_sequence_length", 0) == 20
        return driver.forward("batch_decode", {0: [5]})

    close(last_logits([1] * 20), last_logits([2] * 20))


@pytest.mark.parametrize("device", DEVICES)
def test_a_refused_step_changes_nothing(folders, model, device):
    driver, text = drive(folders[device], device, capacity=48), list(range(37))
    call(driver, "add_sequence", 0)
    call(driver, "add_sequence", 1)
    driver.forward("batch_prefill", {0: text[:20], 1: text[:20]})
    for message, name, *arguments in [
        ("2 more pages are needed, and 0 are free", "begin_forward", [0, 1], [13, 13]),
        ("no sequence has the id 7", "begin_forward", [0, 7], [1, 1]),
        ("at most 160 tokens in a step, got 162", "begin_forward", [0, 1], [1, 161]),
        ("got 0 twice", "begin_forward", [0, 0], [1, 1]),
        ("lengths of 1 or more", "begin_forward", [0, 1], [1, 0]),
        ("expected 2 lengths, got 1", "begin_forward", [0, 1], [1]),
        ("parent of node 1 .* got 1", "begin_forward", [0, 1], [1, 2], [-1, -1, 1]),
        ("a parent for each of 2 tokens, got 1", "begin_forward", [0], [2], [-1]),
        ("is full", "fork_sequence", 0, 2, 5),
        ("up to the length 20, got 21", "fork_sequence", 0, 2, 21),
        ("already has the id 1", "fork_sequence", 0, 1, 16),
        ("already has the id 1", "add_sequence", 1),
        ("at most 20 tokens, got 21", "popn", 0, 21),
        ("0 nodes that await a commit, got 0", "commit_accepted_token_tree_nodes", [1, 0], [-1, 0]),
        ("without support_sliding_window", "enable_sliding_window_for_seq", 0, 8, 1),
        ("no step is open", "get_query_positions"),
        ("export_page_group: transfers", "export_page_group"),
    ]:
        with pytest.raises(Exception, match=message):
            call(driver, name, *arguments)
        assert call(driver, "get_total_sequence_length") == 40
        assert call(driver, "get_num_available_pages") == 0
    with pytest.raises(Exception, match="kv_cache_disagg_mark_send: transfers"):
        driver.builtin("kv_cache_disagg_mark_send", driver.cache)
    call(driver, "remove_sequence", 1)
    close(driver.forward("batch_verify", {0: text[20:]}), logits_of(model, text)[20:])


@pytest.mark.parametrize("device", DEVICES)
def test_the_library_checks_its_tokens(folders, device):
    driver = drive(folders[device], device)
    call(driver, "add_sequence", 0)
    for token in (VOCABULARY, -1):
        with pytest.raises(packrt.InputError, match=f"from 0 to 300 in .*, got {token}"):
            driver.forward("batch_decode", {0: [token]})

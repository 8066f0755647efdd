"""The other built-ins for language models, on TVM's own kernels, against its runtime or NumPy."""

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache

import packrt

RANDOM = np.random.default_rng(0)
HEADS, SIZE, WINDOW = 2, 16, 20


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def ours(name, *arguments):
    values = (packrt.Shape(a) if isinstance(a, list) else a for a in arguments)
    return packrt.get_global_func(f"vm.builtin.{name}")(*values)


def theirs(name, *arguments):
    def value(a):
        if isinstance(a, np.ndarray):
            return tvm.runtime.tensor(a)
        return tvm.runtime.ShapeTuple(a) if isinstance(a, list) else a

    return tvm.get_global_func(f"vm.builtin.{name}")(*map(value, arguments))


def bare_cache(folder, device, kinds, key_heads=1, key_size=SIZE, value_size=SIZE):
    """A cache exactly as TVM's front end makes it."""
    target = tvm.target.Target({"cpu": "llvm", "opencl": "opencl"}[device], host="llvm")
    builder, page = relax.BlockBuilder(), tirx.Var("page", "int64")
    with builder.function("create", [relax.Var("size", relax.ShapeType([page]))]):
        partition, none = relax.ShapeExpr([0, len(kinds)]), relax.prim_value(0)
        heads = (HEADS, key_heads, key_size, value_size, SIZE, SIZE)
        rope = (RopeMode.NONE, 1, 10000, {}, none, key_size)
        cache = TIRPagedKVCache(
            *(
                kinds,
                4,
                256,
                64,
                page,
                0,
                partition,
                len(kinds),
                *heads,
                *rope,
                False,
                "float32",
                target,
            ),
            layer_sliding_window_size=WINDOW,
        )
        builder.emit_func_output(cache._expr)
    module = relax.transform.LegalizeOps()(builder.get())
    if device != "cpu":
        with target:
            module = s_tir.dlight.ApplyDefaultSchedule(s_tir.dlight.gpu.Fallback())(module)
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        relax.build(module, target).export_library(str(folder / "cache.so"))
    return packrt.Model(packrt.load_module(folder / "cache.so"), device)["create"](
        packrt.Shape([16])
    )


def attention(q, k, v, sees):
    scores = np.where(
        sees, np.einsum("qhd,khd->hqk", q, np.broadcast_to(k, (len(k), *q.shape[1:]))), -np.inf
    )
    weights = np.exp(scores * 0.25 - (scores * 0.25).max(axis=2, keepdims=True))
    values = np.broadcast_to(v, (len(v), HEADS, v.shape[2]))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values)


def close(got, want):
    np.testing.assert_allclose(got.numpy(), want, atol=1e-4)


def self_and_cross(cache, layer, device, q, k, v, stored_q, stored_size):
    def result(size):
        return packrt.empty((len(q), HEADS, size), device=device), packrt.empty(
            (len(q), HEADS), device=device
        )

    new, old = result(v.shape[2]), result(stored_size)
    q, k, v, stored_q = (packrt.tensor(x, device) for x in (q, k, v, stored_q))
    ours("attention_kv_cache_self_attention", cache, layer, 0.25, q, k, v, *new)
    ours("attention_kv_cache_cross_attention", cache, layer, 0.25, stored_q, *old)
    return new, old


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_local_layers_beside_full_ones(tmp_path, device):
    cache, qkv = bare_cache(tmp_path, device, ["mha", "mha_sliding"]), normal(90, HEADS + 2, SIZE)
    q, k, v = np.split(qkv, [HEADS, HEADS + 1], axis=1)
    behind = np.arange(90)[:, None] - np.arange(90)
    wants = [attention(q, k, v, (behind >= 0) & (behind < window)) for window in (90, WINDOW)]
    ours("kv_state_add_sequence", cache, 0)
    for rows in map(slice, (0, 7, 8, 58, 59), (7, 8, 58, 59, 90)):
        ours("kv_state_begin_forward", cache, [0], [len(q[rows])])
        assert ours("attention_kv_cache_get_query_positions", cache).tolist() == [*range(90)[rows]]
        for layer, want in enumerate(wants):
            fused, out, again = (packrt.tensor(x[rows], device) for x in (qkv, q, q))
            ours("attention_kv_cache_attention_with_fused_qkv", cache, layer, 0.25, fused, out)
            parts = (packrt.tensor(x[rows], device) for x in (q, k, v))
            ours("attention_kv_cache_attention_with_shared_kv", cache, layer, 0.25, *parts, again)
            close(out, want[rows])
            close(again, want[rows])
        ours("kv_state_end_forward", cache)
    keys, values = (packrt.empty((2, 50, 1, SIZE), device=device) for _ in range(2))
    ours("attention_kv_cache_debug_get_kv", cache, 0, 10, 60, keys, values)
    close(keys, np.stack([k[10:60]] * 2))
    close(values, np.stack([v[10:60]] * 2))


def test_tree_kernels_in_the_order_of_tvms_cpu_branch(tmp_path):
    cache, qkv = bare_cache(tmp_path, "cpu", ["mha"]), normal(8, HEADS + 2, SIZE)
    q, k, v = np.split(qkv, [HEADS, HEADS + 1], axis=1)
    sees = np.tri(8, dtype=bool)
    sees[7, 6] = False
    fused = "attention_kv_cache_attention_with_fused_qkv"
    ours("kv_state_add_sequence", cache, 0)
    ours("kv_state_begin_forward", cache, [0], [5])
    ours(fused, cache, 0, 0.25, qkv[:5], packrt.tensor(q[:5]))
    ours("kv_state_begin_forward", cache, [0], [3], [-1, 0, 0])
    new, old = self_and_cross(cache, 0, "cpu", q[5:], k[5:], v[5:], q[5:], SIZE)
    close(new[0], attention(q[5:], k[5:], v[5:], sees[5:, 5:]))
    close(old[0], attention(q[5:], k[:5], v[:5], True))
    ours(fused, cache, 0, 0.25, qkv[5:], out := packrt.tensor(q[5:]))
    close(out, attention(q, k, v, sees)[5:])
    with pytest.raises(ValueError, match=r"qkv to be float32\[3, 4, 16\], got float32\[2, 4, 16\]"):
        ours(fused, cache, 0, 0.25, qkv[6:], out)
    with pytest.raises(IndexError, match="a layer below 1, got 1"):
        ours(fused, cache, 1, 0.25, qkv[5:], out)
    with pytest.raises(ValueError, match="has a token tree"):
        ours("kv_state_fork_sequence", cache, 0, 1, -1)


@pytest.mark.newer_pocl
def test_mla_on_opencl(tmp_path):
    """TVM has no such kernels for the CPU."""
    device, latent = "opencl", normal(30, 1, 2 * SIZE)
    cache, absorbed = (
        bare_cache(tmp_path, device, ["mla"], 1, 2 * SIZE, SIZE),
        normal(30, HEADS, 2 * SIZE),
    )
    q, k, v = normal(3, 30, HEADS, SIZE)
    ours("kv_state_add_sequence", cache, 0)
    for rows in map(slice, (0, 20, 29), (20, 29, 30)):
        ours("kv_state_begin_forward", cache, [0], [len(q[rows])])
        ours("attention_kv_cache_append_mla_kv", cache, 0, packrt.tensor(latent[rows, 0], device))
        new, old = self_and_cross(cache, 0, device, q[rows], k[rows], v[rows], absorbed[rows], SIZE)
        close(new[0], attention(q[rows], k[rows], v[rows], np.tri(len(q[rows]), dtype=bool)))
        seen = latent[: rows.start if len(q[rows]) > 1 else rows.stop]
        if len(seen):
            close(old[0], attention(absorbed[rows], seen, seen[..., :SIZE], True))
        shares = [np.exp2(part[1].numpy())[..., None] for part in (new, old)]
        want = (shares[0] * new[0].numpy() + shares[1] * old[0].numpy()) / sum(shares)
        close(ours("attention_kv_cache_merge_attn_output_inplace", cache, *new, *old)[0], want)
        ours("kv_state_end_forward", cache)
    ours("kv_state_fork_sequence", cache, 0, 1, 25)
    with pytest.raises(Exception, match="debug_get_kv_mla is for MLA layers"):
        ours("attention_kv_cache_debug_get_kv", cache, 1, 0, 25, *new)


def test_the_recurrent_state():
    def get(stored, slots, places, out):
        np.from_dlpack(out)[:] = np.from_dlpack(stored)[slots.numpy(), places.numpy()]

    def put(stored, slots, places, new):
        np.from_dlpack(stored)[slots.numpy(), (places.numpy() + 1) % 4] = new.numpy()

    def play(call, tensor):
        random, seen = np.random.default_rng(1), []
        state = call("rnn_state_create", 2, 3, 4, (get,), (put,), (tensor(np.ones(5, "f4")),))
        for new in range(200):
            live = [
                one for one in range(new) if attempt(call, "rnn_state_debug_get", state, 0, 0, one)
            ]
            one, kind = int(random.choice(live or [0])), random.integers(6) if live else 0
            if kind >= 4:
                ids = random.permutation(live).tolist()
                call(
                    "kv_state_begin_forward",
                    state,
                    ids,
                    random.choice([1, 1, 1, 2], len(ids)).tolist(),
                )
                for layer in range(2):
                    call(
                        "rnn_state_get",
                        state,
                        layer,
                        0,
                        out := tensor(np.zeros((len(ids), 5), "f4")),
                    )
                    seen.append(out.numpy().tolist())
                    call(
                        "rnn_state_set", state, layer, 0, tensor(random.random((len(ids), 5), "f4"))
                    )
                call("kv_state_end_forward", state)
            else:
                name, *arguments = [
                    ("add_sequence", new),
                    ("fork_sequence", one, new, -1),
                    ("popn", one, int(random.integers(3))),
                    ("remove_sequence", one),
                ][kind]
                seen.append(attempt(call, f"kv_state_{name}", state, *arguments))
        return seen

    def attempt(call, *arguments):
        try:
            call(*arguments)
        except (RuntimeError, ValueError, KeyError, MemoryError):
            return False
        return True

    seen = play(ours, packrt.tensor)
    assert seen == play(theirs, tvm.runtime.tensor)
    assert False in seen


@pytest.mark.parametrize("sinks", [0, 2])
def test_the_legacy_cache(sinks):
    rows, views = normal(60, 3), []
    for call in (ours, theirs):
        grown, window = (call("attention_kv_cache_create", rows[:2], [n, 3], 2) for n in (2, 8))
        views.append([])
        for start, end in zip((2, 5, 6, 11, 15, 21), (5, 6, 11, 15, 21, 22), strict=True):
            call("attention_kv_cache_append", grown, rows[start:end])
            call("attention_kv_cache_array_popn", (grown,), 1)
            name, more = (
                ("window_override_with_sinks", [sinks]) if sinks else ("window_override", [])
            )
            call(f"attention_kv_cache_{name}", window, rows[start:end], 8, *more)
            views[-1] += [
                call("attention_kv_cache_view", c).numpy().tolist() for c in (grown, window)
            ]
        call("attention_kv_cache_update", window, rows[50:58])
        views[-1].append(call("attention_kv_cache_view", window, [8, 3]).numpy().tolist())
        call("attention_kv_cache_array_clear", (grown, window))
        assert tuple(call("attention_kv_cache_view", grown).shape) == (0, 3)
    assert views[0] == views[1]


def test_the_samplers_choose_as_tvms_do():
    for _ in range(200):
        logits, (temperature, top_p, uniform) = normal(1, 1, 500) * 3, RANDOM.random(3).tolist()
        chances = np.exp(logits) / np.exp(logits).sum()
        for name, *arguments in [
            ("sample_top_p_from_logits", logits, temperature * 2, top_p, uniform),
            ("sample_top_p_from_logits", logits, 0.0, top_p, uniform),
            # With a lower top-p, TVM favours the likeliest token.
            ("sample_top_p_from_prob", chances, 1.0, uniform),
        ]:
            assert ours(name, *arguments) == theirs(name, *arguments)
    chances, uniforms = RANDOM.dirichlet(np.ones(50), 30).astype("f4"), RANDOM.random((30, 1), "f4")
    close(
        ours("multinomial_from_uniform", chances, uniforms),
        theirs("multinomial_from_uniform", chances, uniforms).numpy(),
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("apply_softmax_with_temperature", [0.7]),
        ("apply_repetition_penalty", [np.int32([1, 4, 4, 9]), 1.3]),
        ("apply_presence_and_frequency_penalty", [np.int32([0, 3]), np.int32([2, 5]), 0.5, 0.25]),
    ],
)
def test_logits_change_as_on_tvm(name, arguments):
    logits = normal(1, 10)
    theirs(name, want := tvm.runtime.tensor(logits), *arguments)
    ours(name, logits, *arguments)
    close(want, logits)


def test_the_samplers_on_awkward_logits():
    logits = np.float32([[-1000, -1001, -np.inf]])
    ours("apply_softmax_with_temperature", logits, 1.0)
    np.testing.assert_allclose(logits, [[0.731059, 0.268941, 0]], 1e-5)
    for message, name, *arguments in [
        ("logit 1, got NaN", "sample_top_p_from_logits", np.float32([0, np.nan]), 1.0, 1.0, 0.5),
        (
            "no logit is above -inf",
            "sample_top_p_from_logits",
            np.float32([-np.inf]),
            1.0,
            1.0,
            0.5,
        ),
        ("one row", "sample_top_p_from_prob", np.ones((2, 2), "f4"), 1.0, 0.5),
        ("a token below 3, got 3", "apply_repetition_penalty", logits, np.int32([0, 3]), 2.0),
    ]:
        with pytest.raises((ValueError, IndexError), match=f"{name}: .*{message}"):
            ours(name, *arguments)

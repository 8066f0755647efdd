"""Recurrent layers, transforms, regions, narrow types and ONNX Runtime's own operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import packrt_compile

from support import GPU, assert_agrees, parse, results

RANDOM = np.random.default_rng(0)


def weights(**shapes):
    return {name: RANDOM.standard_normal(shape, "f4") / 3 for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("op", "options", "target"),
    [
        ("LSTM", "clip = 0.9", None),
        ("LSTM", "input_forget = 1", GPU),
        ("GRU", "linear_before_reset = 1", None),
        (
            "GRU",
            'activations = ["HardSigmoid", "Softsign", "Sigmoid", "Tanh"], '
            "activation_alpha = [0.3], activation_beta = [0.4]",
            None,
        ),
        ("GRU", "linear_before_reset = 0", GPU),
        ("RNN", 'activations = ["Relu", "Relu"]', None),
    ],
)
def test_recurrent_layers(tmp_path, op, options, target):
    gates, more = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * 21, ", h, p" * (op == "LSTM")
    text = f"""(float[t, b, 5] x, int32[b] lengths, float[2, b, 21] h) => (float y, float last) {{
        y, last = {op}<direction = "bidirectional", hidden_size = 21, {options}>(
            x, w, r, bias, lengths, h{more}) }}"""
    path = parse(
        tmp_path, text, **weights(w=(2, gates, 5), r=(2, gates, 21), bias=(2, 2 * gates), p=(2, 63))
    )
    cases = [
        [(t, b, 5), RANDOM.integers(1, t + 1, b, "i4"), (2, b, 21)]
        for t, b in ((1, 1), (7, 3), (4, 17))
    ]
    assert_agrees(path, cases, target, 1e-4)


@pytest.mark.deep
@pytest.mark.parametrize(
    ("axis", "lengths", "target"),
    [("n", (1, 2, 7, 1000), None), ("n", (7,), GPU), (2048, (2048,), None), (601, (601,), None)],
)
def test_fourier_transforms(tmp_path, axis, lengths, target):
    path = parse(
        tmp_path,
        f"(float[b, {axis}, 2] x) => (float y, float z) {{ y = DFT(x) z = DFT<inverse = 1>(x) }}",
    )
    for length in lengths:
        x = RANDOM.standard_normal((3, length, 2), "f4")
        for got, transform in zip(
            results(path, x, target=target), (np.fft.fft, np.fft.ifft), strict=True
        ):
            want = transform(x.view("c8")[..., 0].astype("c16"))
            assert abs(got.view("c8")[..., 0] - want).max() < 2e-6 * abs(want).max()


def test_a_negative_mean_has_the_phase_that_pytorch_gives(tmp_path):
    text = "(float[b, n, 1] x) => (float y) { y = STFT(x, step, window) }"
    path = parse(tmp_path, text, step=5, window=np.hanning(20).astype("f4"))
    [spectrum] = results(path, -RANDOM.random((1, 60, 1), "f4"))
    assert (spectrum[..., 0, 1] > 0).all() and (spectrum[..., 0, 1] < 1e-12).all()


def test_a_spectrogram(tmp_path):
    text = "(float[b, n, 1] x) => (float y) { y = STFT(x, step, window) }"
    path = parse(tmp_path, text, step=160, window=np.hanning(400).astype("f4"))
    assert_agrees(path, [[(1, 400, 1)], [(2, 1999, 1)]], tolerance=1e-3)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ("sampling_ratio = 0", None),
        ('sampling_ratio = 2, mode = "max"', None),
        ("spatial_scale = 0.5", GPU),
    ],
)
def test_regions(tmp_path, options, target):
    text = f"""(float[2, 19, h, w] x, float[n, 4] boxes, int64[n] at) => (float y) {{
        y = RoiAlign<output_height = 3, output_width = 2, {options}>(x, boxes, at) }}"""
    boxes = np.sort(RANDOM.uniform(-4, 16, (9, 2, 2)).astype("f4"), 1).reshape(9, 4)
    assert_agrees(
        parse(tmp_path, text), [[(2, 19, 11, 13), boxes, RANDOM.integers(2, size=9)]], target
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_value_of_a_narrow_type_and_those_between(tmp_path, dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"(float[n] x) => (float y) {{ y = Cast<to = {code}, saturate = 0>(x) }}"
    bits = ml_dtypes.finfo(dtype).bits
    with np.errstate(all="ignore"):
        values = np.sort(np.arange(2**bits, dtype=f"u{bits // 8}").view(dtype).astype("f4"))
        x = np.concatenate([values, values[1:] / 2 + values[:-1] / 2, values * 1.07, -values])
        want = x.astype(dtype).astype("f4")
    np.testing.assert_array_equal(results(parse(tmp_path, text, 21), x)[0].astype("f4"), want)


def test_narrow_weights_stay_narrow(tmp_path):
    text = """(bfloat16[n, 256] x) => (float y) { p = MatMul(x, w) f = Cast<to = 1>(p)
        wide = DequantizeLinear<axis = 0, block_size = 32>(digits, scales) y = MatMul(f, wide) }"""
    given = weights(w=(256, 256), scales=(8, 256))
    given |= {
        "w": given["w"].astype("bfloat16"),
        "digits": RANDOM.integers(16, size=(256, 256)).astype("uint4"),
    }
    report = packrt_compile.compile(
        parse(tmp_path, text, 21, **given), tmp_path / "m.so", weights_apart=True
    )
    assert report.largest_difference is not None
    assert report.weights.stat().st_size < 256 * 256 * 2.8


def test_attention_with_a_past(tmp_path):
    text = """(float[b, n, 8] x, int32[b, t] mask, float[2, b, 2, p, 4] past,
               float[b, 2, p, 4] k, float[b, 2, p, 4] v)
        => (float y, float present, float z, float keys, float values) {
        y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(
            x, w, bias, mask, past)
        z, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2>(
            y, x, x, bias, mask, , k, v) }"""
    mask = np.array([[1] * 8, [1, 1, 0, 1, 1, 1, 1, 0]], "i4")
    case = [(2, 5, 8), mask, (2, 2, 2, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4)]
    assert_agrees(parse(tmp_path, text, **weights(w=(8, 24), bias=(24,))), [case])


@pytest.mark.parametrize("options", ["do_rotary = 1", "local_window_size = 3, softcap = 2.0"])
def test_grouped_queries(tmp_path, options):
    text = f"""(float[b, n, 64] q, float[b, n, 32] x, float[b, 2, p, 16] k, float[b, 2, p, 16] v,
                int32[b] last, int32 total) => (float y, float keys, float values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<
            num_heads = 4, kv_num_heads = 2, {options}>(
            q, x, x, k, v, last, total{", cos, sin" * ("rotary" in options)}) }}"""
    cases = [
        [
            (len(last), n, 64),
            (len(last), n, 32),
            *[(len(last), 2, past, 16)] * 2,
            np.array(last, "i4"),
            np.array(past + n, "i4"),
        ]
        for n, past, last in ((6, 0, [5, 5]), (1, 6, [6, 3]), (5, 4, [8]))
    ]
    assert_agrees(
        parse(tmp_path, text, **weights(cos=(16, 8), sin=(16, 8))), cases, shapes={"p": (0, None)}
    )


def test_other_fused_operators(tmp_path):
    text = """(int32[b, n] ids, int32[b, n] mask) => (float y, int32 lengths, float z) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, gain, mask)
        s = com.microsoft.SkipSimplifiedLayerNormalization(e, e, gain)
        r = com.microsoft.RotaryEmbedding<interleaved = 1>(s, first, cos, sin)
        g = com.microsoft.QuickGelu<alpha = 1.5>(r) n = SimplifiedLayerNormalization(g, gain)
        y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(n, words)
        z = com.microsoft.GatherBlockQuantized<block_size = 16>(digits, ids, scales) }"""
    given = weights(words=(9, 8), places=(7, 8), gain=(8,), cos=(9, 2), sin=(9, 2), scales=(9, 2))
    path = parse(
        tmp_path, text, first=[2], digits=RANDOM.integers(256, size=(9, 16), dtype="u1"), **given
    )
    assert_agrees(path, [[RANDOM.integers(9, size=(2, 5), dtype="i4"), np.tri(2, 5, 2, "i4")]])


def test_drawn_classes_follow_their_weights(tmp_path):
    text = "(float[n, 3] x) => (int32 y) { y = Multinomial<sample_size = 4000>(x) }"
    [drawn] = results(parse(tmp_path, text), np.array([[0, -np.inf, np.log(3)]], "f4"))
    np.testing.assert_allclose(np.bincount(drawn[0]) / 4000, [0.25, 0, 0.75], atol=0.05)


def test_the_greatest_of_each_bin(tmp_path):
    text = """(float[2, 3, h, w] x, float[n, 5] r) => (float y) {
        y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, r) }"""
    boxes = np.array(
        [[0, 1, 3, 15, 9], [1, -5, 8, 4, 40], [1, 50, 50, 60, 70], [0, 9, 9, 2, 2]], "f4"
    )
    assert_agrees(parse(tmp_path, text), [[(2, 3, 7, 9), boxes]])

"""ONNX's own node tests. Those in `onnx_nodes_passing.txt` pass, and all the others are refused."""

import os
import pathlib
import re
import textwrap
import warnings
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

import packrt
import packrt_compile
from packrt_compile.importer.call import CONVERTERS

from support import GPU

PASSING = set(pathlib.Path(__file__).with_name("onnx_nodes_passing.txt").read_text().split())
SAMPLED = 48  # one in so many is not left to the deep group
# The expected values of these are one particular random draw.
RANDOM = re.compile("bernoulli|training_dropout(?!_zero)")
# ONNX Runtime's results differ from the recorded ones here, and are the ones that we follow.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {
        case.name: case
        for case in collect_testcases()
        if "expanded" not in case.name and not RANDOM.search(case.name)
    }


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_the_list_names_cases():
    assert not PASSING - set(CASES)


def test_the_manual_lists_the_operators():
    """Those without a converter count if their definition in ONNX passes its own test."""
    tested = (node for name in PASSING for node in CASES[name].model.graph.node)
    works = {*CONVERTERS, *(f"{x.domain}.{x.op_type}".lstrip(".") for x in tested)}
    schemas = (x for x in onnx.defs.get_all_schemas() if x.domain in ("", "ai.onnx.ml"))
    known = {f"{x.domain}.{x.name}".lstrip(".") for x in schemas}
    known -= {"ai.onnx.ml.ZipMap"}  # which the page explains

    def paragraph(title, names, domain):
        own = sorted(name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == domain)
        return textwrap.fill(f"**{title}:** {', '.join(own)}.", 120) + "\n\n" if own else ""

    lists = "".join(
        f"## {f'`{domain}`' if domain else 'Standard operators'}\n\n"
        + paragraph("Compiled", works, domain)
        + paragraph("Refused", known - works, domain)
        for domain in sorted({name.rpartition(".")[0] for name in works})
    )
    page = pathlib.Path(__file__).parents[2] / "docs/operators.md"
    wanted = page.read_text().partition("## ")[0] + lists[:-1]
    if os.environ.get("UPDATE_SNAPSHOTS"):
        page.write_text(wanted)
    assert page.read_text() == wanted, "run this test with UPDATE_SNAPSHOTS=1"


@pytest.mark.filterwarnings("ignore:not compared")
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(
            name,
            target,
            marks=[pytest.mark.deep] * bool(target or zlib.crc32(name.encode()) % SAMPLED),
        )
        for target in (None, GPU)
        for name in CASES
    ],
)
def test_a_node(tmp_path, name, target):
    case, source, library = CASES[name], tmp_path / "model.onnx", tmp_path / "model.so"
    model, (arrays, outputs) = case.model, (list(map(as_array, x)) for x in case.data_sets[0])
    inputs = dict(zip((port.name for port in model.graph.input), arrays, strict=True))
    if name == DISPUTED:
        model.ir_version = 10
        outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    onnx.save(model, source)
    try:
        packrt_compile.compile(source, library, target=target, check=False)
    except packrt_compile.CompileError as error:
        if target == "vulkan" and "of float64" in str(error):
            pytest.xfail(str(error))
        if name in PASSING or "cannot generate" in str(error):
            raise
        return
    results = packrt.Model(packrt.load_module(library), target or "cpu")["main"](
        *map(np.array, inputs.values())
    )
    for got, want in zip(
        results if isinstance(results, tuple) else [results], outputs, strict=True
    ):
        got, coarse = got.numpy(), {"float16": 4e-3, "bfloat16": 2e-2}.get(want.dtype.name, 0)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if "float" in want.dtype.name:
            # The recorded transforms were computed in float32.
            least = 1e-3 if re.search("dft|stft", name) else 1e-5
            np.testing.assert_allclose(
                got.astype("f8"), want.astype("f8"), case.rtol + coarse, least + coarse
            )
        else:
            np.testing.assert_array_equal(got, want)
    assert name in PASSING, "it passes now, so add it to the list"

"""Sums up the tables of docs/performance.md, as its chart and as the README's table."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from report import fill

_EITHER = "ONNX Runtime or OpenVINO"
# What each line compares, with whom, its table, and a pattern for the rows that count.
_HEADLINES = (
    ("Text models on padded batches", _EITHER, "padded", ""),
    ("Text, image and speech models in float32", _EITHER, "floats", ""),
    ("The same in bfloat16", _EITHER, "halves", ""),
    ("Files quantised to int8", _EITHER, "integers", ""),
    ("Forests and boosted trees", "ONNX Runtime", "brought", "forest|XGBoost|LightGBM"),
    ("From the start to the first result", "ONNX Runtime", "starts", "first result"),
    ("A language model: each token", "llama.cpp", "language|large", "each token after"),
    ("A language model: a prompt", "llama.cpp", "language|large", ": a prompt of"),
    ("A language model: start to first token", "llama.cpp", "language|large", "first token"),
)


def _ratios(page: str, tables: str, rows: str) -> list[float]:
    text = "".join(re.findall(rf"<!-- (?:{tables}) -->\n(.*?)<!-- end -->", page, re.DOTALL))
    found = re.findall(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+) \|", text, re.MULTILINE)
    return [float(ratio) for label, ratio in found if re.search(rows, label)]


def _chart(lines: list[tuple[str, str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(8, 0.32 * len(lines) + 0.8), layout="constrained")
    axes = figure.add_subplot()
    for label, _, ratios in lines:
        axes.plot(ratios, [label] * len(ratios), "o", color="#3b7dd8", alpha=0.6)
    axes.axvline(1, color="#888888", linewidth=1)
    axes.set_xlim(left=0)
    axes.set_xlabel("packrt's time over the fastest peer's, for each case")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "packrt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish_headlines(page: Path, readme: Path) -> None:
    text = page.read_text()
    lines = [(label, peer, _ratios(text, *where)) for label, peer, *where in _HEADLINES]
    table = ["| Case | Against | packrt's time over the peer's |", "|---|---|--:|"]
    table += [f"| {label} | {peer} | {min(x):.2f} to {max(x):.2f} |" for label, peer, x in lines]
    fill(readme, {"headlines": "\n".join(table)})
    _chart(lines, page.with_suffix(".svg"))

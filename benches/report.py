"""Writes measurements into Markdown pages, as tables."""

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "BF16",
    "amx_tile": "AMX",
}


@dataclass(frozen=True)
class Row:
    """One case, with each side's figure from each round."""

    label: str
    ours: Sequence[float]
    baseline: Sequence[float]
    target: float | None
    unit: str = "ns"

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.baseline)

    @property
    def spread(self) -> tuple[float, float]:
        """The first and third quartiles of the rounds' own ratios."""
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.baseline, strict=True)]
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        return low, high

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


def quantity(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / 2**20:.0f} MiB"
    scale, name = next(s for s in ((1e6, "ms"), (1e3, "µs"), (0, "ns")) if value >= s[0])
    scaled = value / max(scale, 1)
    return f"{scaled:.0f} {name}" if scaled >= 100 else f"{scaled:.3g} {name}"


def rounded(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 0.1 else f"{ratio:.2f}"


def table(rows: list[Row]) -> str:
    if not rows:
        return "Not measured, since this processor lacks the instructions."
    lines = ["| Case | packrt | Baseline | Ratio | Spread | Target |", "|---|--:|--:|--:|--:|--:|"]
    for row in rows:
        target = "" if row.target is None else f"{row.target:g}"
        cells = [
            row.label,
            quantity(statistics.median(row.ours), row.unit),
            quantity(statistics.median(row.baseline), row.unit),
            rounded(row.ratio),
            " to ".join(map(rounded, row.spread)),
            f"**missed** {target}" if row.missed else target,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    processor = re.findall(r"model name\s*: (.*)", facts)[0]
    flags = re.findall(r"flags\s*: (.*)", facts)[0].split()
    has = [name for flag, name in _INSTRUCTIONS.items() if flag in flags]
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores of an {processor}, with {', '.join(has)}."


def fill(page: Path, parts: dict[str, str]) -> None:
    """Replaces what stands between each `<!-- name -->` and the next `<!-- end -->`."""
    page.write_text(
        re.sub(
            r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
            lambda found: (
                f"{found[1]}{parts[found[2]]}\n{found[3]}" if found[2] in parts else found[0]
            ),
            page.read_text(),
            flags=re.DOTALL,
        )
    )

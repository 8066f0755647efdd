"""The code in the manual, the examples and the benchmark all run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support import CHAT, DIGITS, MODERN, ROOT, blocks, run_python


def test_the_manual(tmp_path: Path) -> None:
    for file in (
        DIGITS,
        *MODERN.glob("mlp_params.*"),
        MODERN / "kernels.so",
        MODERN / "described.so",
    ):
        shutil.copy(file, tmp_path)
    run_python("\n".join(blocks("docs/python.md", "python")), cwd=tmp_path)


def test_the_tutorial(tmp_path: Path) -> None:
    page = "docs/compiling-models.md"
    [expected] = blocks(page, "text")
    compile_it, run_it = "\n".join(blocks(page, "python")[:-1]), blocks(page, "python")[-1]
    run_python(compile_it, cwd=tmp_path, timeout=200)
    without_compiler = "import sys; sys.modules.update(tvm=None, tvm_ffi=None, torch=None)\n"
    assert run_python(without_compiler + run_it, cwd=tmp_path) == expected

    [program] = blocks(page, "rust,no_run")
    assert (ROOT / "examples/tutorial.rs").read_text().endswith(program)
    built = os.environ["PACKRT_TUTORIAL"]
    assert subprocess.check_output([built], cwd=tmp_path, text=True) == expected


def test_the_page_on_language_models(tmp_path: Path) -> None:
    shutil.copytree(CHAT, tmp_path / "smollm")
    assert run_python("\n".join(blocks("docs/language-models.md", "python")), cwd=tmp_path)


def test_the_example() -> None:
    script = ROOT / "examples/python/digits.py"
    output = run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert output.count("[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]") == 3


def test_the_benchmark() -> None:
    script = ROOT / "benches/python_calls.py"
    output = run_python(f"import runpy; runpy.run_path({str(script)!r})['main'](rounds=1)")
    assert re.match(r"python_own_tensors \d+ \d+\npython_numpy \d+ \d+\n", output)

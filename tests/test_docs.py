"""The code in the README and docs runs, and the reference is current."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
CODE = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "__main__"})
    plt.close("all")
    assert capsys.readouterr().out


def test_the_reference_is_current():
    script = runpy.run_path(ROOT / "docs" / "build_reference.py")
    assert script["build"]() == script["PAGE"].read_text(), "run python docs/build_reference.py"


def test_the_external_program_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rate = runpy.run_path(str(ROOT / "examples" / "external_program.py"), run_name="__main__")[
        "result"
    ]["posterior"]["rate"]
    assert rate.mean() == pytest.approx(16 / 11, abs=0.15)  # four errors of a mean of 100 runs
    assert rate.std() == pytest.approx(4 / 11, rel=0.25)

"""The recipe, the manual's table of it, and the benchmark that varies it."""

import re
import subprocess
import sys
from pathlib import Path

import ablation
import pytest

from bitwright.recipe import Recipe

METHOD = Path(__file__).parents[2] / "docs/method.md"


def test_the_manual_lists_every_constant_with_its_value():
    table = METHOD.read_text(encoding="utf-8").partition("## Constants")[2]
    listed = dict(re.findall(r"\| `(\w+)` \| ([^|]+) \|", table))
    expected = {
        name: ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        for name, value in Recipe()._asdict().items()
    }
    assert listed == expected


def test_every_step_of_the_manual_links_to_a_file():
    links = re.findall(r"\]\((\.\./src/[^)]+)\)", METHOD.read_text(encoding="utf-8"))
    assert links and [link for link in links if not (METHOD.parent / link).is_file()] == []


def test_importing_it_does_not_import_torch():
    code = "import sys, bitwright.recipe; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.families
def test_each_ablation_changes_the_output(dense, text, tmp_path, monkeypatch, capsys):
    arguments = [dense, tmp_path, "--calibration", text, "--text", text, "--tokens", 4096]
    monkeypatch.setattr(sys, "argv", ["ablation.py", *map(str, arguments)])
    ablation.main()
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    outputs = {(tmp_path / str(index) / "model.safetensors").read_bytes() for index in range(len(rows))}
    assert len(rows) == len(outputs) == len(ablation.LEFT_OUT) + 4

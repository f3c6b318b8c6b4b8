"""Run the examples of the README and the manual, with tiny models in folders named as the real ones are."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import ternary
import tiny
from running import cli
from typer.main import get_command

from bitwright.calibrate import windows
from bitwright.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_line(words):
    if words[0] == "bitwright":
        cli(*words[1:])
    elif words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    else:  # a benchmark takes an hour, so only its options are checked
        assert words[0] == "python"
        usage = subprocess.run([sys.executable, words[1], "-h"], cwd=ROOT, capture_output=True, text=True, check=True)
        assert all(word in usage.stdout for word in words if word.startswith("--") and " " not in word)
        passed_on = {part for word in words if " " in word for part in word.split() if part.startswith("--")}
        assert passed_on <= {name for option in get_command(app).commands["quantize"].params for name in option.opts}


@pytest.mark.system
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, dense, moe, source_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(windows, "DEFAULT_TOKENS", 512)
    monkeypatch.setattr(windows, "TOKENS_PER_EXPERT", 128)
    routed, content = source_of("deepseek_v3"), page.read_text(encoding="utf-8")
    models = {"HuggingFaceTB/SmolLM2-135M-Instruct": dense, "ibm-granite/granite-3.1-1b-a400m-instruct": moe}
    for name, folder in (models | {"MODEL": routed}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    for seed, name in enumerate(("wiki.valid.raw", "wiki.test.raw", "my-text.txt")):
        Path(name).write_text(tiny.words(20_000, seed), encoding="utf-8")
    if "convert pack" in content:
        ternary.prism_pack(source_of("wide_vl"), tmp_path / "pack", True)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            run_line(shlex.split(line, comments=True))


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            titles = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles], page


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = [option.opts for command in get_command(app).commands.values() for option in command.params]
    assert [names for names in options if names[0][0] == "-" and not any(name in manual for name in names)] == []

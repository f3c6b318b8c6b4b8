"""The HTML pages and the model card."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import pytest
import tiny
from huggingface_hub import ModelCard
from running import cli

import bitwright
from bitwright.allocate.plan import PlannedTensor
from bitwright.pipeline.manifest import Fallback
from bitwright.report.html.output import output_page

pytestmark = pytest.mark.job_steps("plain_rounding")

HOSTILE = "<img src=x onerror=alert(1)>[a](b)`\x1b[31m"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PROBE = """<script>
const style = getComputedStyle(document.body), cells = [...document.querySelectorAll(".experts rect")];
document.title = JSON.stringify({
  paper: style.backgroundColor, ink: style.color, overflow: document.documentElement.scrollWidth - innerWidth,
  cells: cells.length, narrowest: Math.min(...cells.map(cell => cell.getBoundingClientRect().width)),
  shades: new Set(cells.map(cell => getComputedStyle(cell).fill)).size,
  charts: document.querySelectorAll("svg.chart").length, fetched: performance.getEntriesByType("resource").length,
});
</script>"""


@pytest.fixture(scope="module")
def made(moe, text, tmp_path_factory):
    """From a model in the layout of the Hub's cache, which has a licence."""
    root = tmp_path_factory.mktemp("made")
    source = shutil.copytree(moe, root / "models--owner--tiny" / "snapshots" / ("a" * 40))
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\ntags: [x]\n---\n# Tiny\n")
    return bitwright.quantize(source, root / "out", bpw=5.5, calibration=text, tokens=64, pins=["*o_proj*=8"])


def headings(page):
    return re.findall("<h2>(.*)</h2>", page)


def test_an_output_holds_a_report_of_its_own_figures(made):
    page = (made.output / "bitwright_report.html").read_text()
    assert headings(page) == [
        *("What was lost", "What another size would buy", "By layer", "Where the bits and the loss are"),
        *("Schemes by role", "Tokens per expert", "Fallbacks"),
    ]
    assert f"<dd>{made.comparison.artifacts[0].kl:.3g}</dd>" in page
    parts = [part for tensor in made.manifest.tensors for part in tensor.parts]
    assert any(part.fallbacks for part in parts)
    assert all(part.planned in page and fallback.reason in page for part in parts for fallback in part.fallbacks)
    down = next(part for part in parts if part.planned.endswith("1.block_sparse_moe.experts.down_proj.weight"))
    assert [int(count) for count in re.findall(r"<title>1\.\d+: (\d+)<", page)] == list(down.tokens)
    assert not re.search(r"<script|\bsrc=|href=|url\(", page)


def test_the_curve_predicts_the_plans_of_other_sizes(dense):
    curve = bitwright.plan(dense, bpw=5, effort="quick").curve
    assert [size for size, _ in curve] == sorted({size for size, _ in curve})
    for size, loss in curve[:: len(curve) // 3][:3]:
        assert bitwright.plan(dense, size=size, effort="quick").predicted_loss == pytest.approx(loss, rel=0.01)


def test_the_card_has_the_hubs_front_matter_and_no_local_path(made, text):
    card = ModelCard.load(made.output / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("owner/tiny", "quantized")
    assert (card.data.license, card.data.license_name, card.data.library_name) == ("other", "tiny-1.0", "mlx")
    assert f"| KL, mean | {made.comparison.artifacts[0].kl:.4g} |" in card.text
    assert "mlx_lm.generate" in card.text
    for file in ("README.md", "bitwright_report.html", "bitwright_plan.json", "bitwright_manifest.json"):
        assert str(made.output.parents[1]) not in (made.output / file).read_text()


def test_the_cards_command_makes_the_same_weights(made, moe, text, tmp_path, monkeypatch):
    command = re.search("    bitwright (quantize .*)", (made.output / "README.md").read_text())[1]
    words = shlex.split(command)
    assert words[1] == f"owner/tiny@{'a' * 40}"
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, tmp_path)
    cli("quantize", moe, *words[2:])
    assert (tmp_path / "OUT/model.safetensors").read_bytes() == (made.output / "model.safetensors").read_bytes()


@pytest.mark.parametrize("front", ["license: '<b>x</b>'", "license: [", "- a", "license: {a: &x [*x]}"])
def test_names_and_licences_never_become_markup(dense, tmp_path, front):
    source = shutil.copytree(dense, tmp_path / HOSTILE)
    (source / "README.md").write_text(f"---\n{front}\n---\n")
    output = bitwright.quantize(source, tmp_path / "out", bits=4, effort="quick").output
    card = ModelCard.load(output / "README.md")
    assert (card.data.license, card.data.base_model) == (None, None)
    prose = "\n".join(line for line in card.text.splitlines() if not line.startswith("    "))
    for shown in (prose, (output / "bitwright_report.html").read_text()):
        assert "<img" not in shown
        assert "\x1b" not in shown
    assert "[a](b)" not in prose


def test_compare_charts_artifacts_of_any_format(dense, tmp_path):
    outputs = [
        bitwright.quantize(dense, tmp_path / to, to=to, bits=4, effort="quick").output for to in ("autoround", "cactus")
    ]
    (outputs[0] / "bitwright_manifest.json").unlink()
    cli("compare", dense, *outputs, "--windows", 2, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert headings(page) == [
        "KL against size",
        "What was lost",
        "By position",
        "By layer",
        *(f"Inside {output.name}" for output in outputs),
    ]
    assert page.count("<caption>Bits per weight") == 2 and str(tmp_path) not in page
    assert "overwrites nothing" in cli("compare", dense, outputs[0], "--html", tmp_path / "page.html", code=2).stderr


def test_audit_shows_findings_and_biases(tmp_path):
    model = tiny.make(tmp_path / "source", "deepseek_v3", bias=(34.0, 34.6))
    edited = tiny.edited(model, tmp_path / "edited", model_type=HOSTILE)
    result = bitwright.audit(edited, html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert result.findings
    assert all(finding.remedy in unescape(page) for finding in result.findings)
    assert "Tokens that a cast reroutes" in page
    assert "<img" not in page


def enlarged(made, layers, experts):
    """The plan and manifest of a model with so many copies of one layer."""

    def moved(name, layer):
        return name.replace("layers.0.", f"layers.{layer}.")

    def grown(part, layer):
        tokens = tuple((layer + 7 * e) ** 2 % 997 for e in range(experts)) if "experts" in part.planned else part.tokens
        starved = tuple(Fallback(expert=e, reason="no token reached it") for e, n in enumerate(tokens) if not n)
        return part.model_copy(update={"planned": moved(part.planned, layer), "tokens": tokens, "fallbacks": starved})

    planned = [
        PlannedTensor(**t.model_dump() | {"name": moved(t.name, layer), "layer": layer})
        for layer in range(layers)
        for t in made.plan.tensors
        if t.layer == 0
    ]
    stored = [
        t.model_copy(update={"parts": tuple(grown(part, layer) for part in t.parts)})
        for layer in range(layers)
        for t in made.manifest.tensors
        if "layers.0." in t.name
    ]
    plan = made.plan.model_copy(update={"tensors": planned})
    return replace(made, plan=plan, manifest=made.manifest.model_copy(update={"tensors": stored}))


@pytest.mark.system
@pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium")
@pytest.mark.parametrize(("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(20, 23, 28)")])
def test_a_browser_shows_78_layers_of_256_experts_in_light_and_dark(made, tmp_path, scheme, paper):
    page = output_page(enlarged(made, 78, 256))
    assert len(page) < 2_500_000
    # The page forbids scripts, so the probe needs that lifted.
    (tmp_path / "page.html").write_text(page.replace("default-src 'none';", "") + PROBE)
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    flags = ["--headless", *quiet.split(), "--disable-sync"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    flags += [f"--user-data-dir={tmp_path}/profile", f"--blink-settings=preferredColorScheme={scheme}"]
    command = [CHROMIUM, *flags, "--window-size=1280,900", "--dump-dom", (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    assert seen["paper"] == paper != seen["ink"]
    assert (seen["cells"], seen["charts"], seen["fetched"]) == (78 * 256, 4, 0)
    assert seen["overflow"] <= 0
    assert seen["narrowest"] >= 4
    assert seen["shades"] > 4

"""The card and the page say what their figures rest on, and what they leave out."""

from html import unescape

import pytest
import tiny
from running import cli

import bitwright
from bitwright.formats.labels import inherited_terms
from bitwright.store.layout import read_checkpoint

pytestmark = pytest.mark.job_steps("plain_rounding")


def reports(source, out, *arguments):
    cli("quantize", source, "-o", out, *arguments)
    texts = (unescape((out / file).read_text()) for file in ("README.md", "bitwright_report.html"))
    return [" ".join(text.split()) for text in texts]


def test_quick_effort_tells_its_guesses_from_its_measured_kl(dense, out):
    for text in reports(dense, out, "--bpw", 5, "--effort", "quick"):
        assert "loss is a guess, from priors" in text and "one pass over random tokens" in text
        assert "KL, mean" in text and "nothing was measured" not in text.lower()


def test_a_measured_plan_that_is_rounded_quickly_says_both(dense, text, tmp_path, out):
    bitwright.plan(dense, tmp_path / "plan.json", bpw=5, calibration=text, tokens=128)
    for said in reports(dense, out, "--plan", tmp_path / "plan.json", "--effort", "quick"):
        assert "measured on 128 tokens" in said and "rounded at quick effort, without calibration" in said


@pytest.mark.families
@pytest.mark.parametrize(("more", "how"), [((), "on the same text"), (("--tokens", 256), "on 256 tokens")])
def test_the_text_of_the_rounding_is_named_if_it_is_not_the_plans(dense, text, tmp_path, out, more, how):
    bitwright.plan(dense, tmp_path / "plan.json", bpw=5, calibration=text, tokens=128)
    for said in reports(dense, out, "--plan", tmp_path / "plan.json", *more):
        assert "measured on 128 tokens" in said and f"rounded at standard effort, {how}" in said


@pytest.mark.families
@pytest.mark.parametrize(
    ("given", "said"),
    [
        (("--towers", 4), "vision tower is quantized to 4/64, and was not tested"),
        (("--set", "*vision_model*fc1*=8"), "vision tower is quantized to 8/64, and was not tested"),
        ((), "vision tower is kept in float, and was not tested"),
    ],
)
def test_towers_are_said_to_be_untested(source_of, out, given, said):
    assert all(said in text for text in reports(source_of("idefics3"), out, "--bits", 4, "--effort", "quick", *given))


@pytest.mark.parametrize(
    ("link", "kept"),
    [
        ("https://example.org/terms?v=1#use", True),
        ("LICENSE.txt", True),
        ("./legal/LICENSE", True),
        ("javascript:alert%281%29", False),
        ("JavaScript://example.org/%0Aalert%281%29", False),
        ('"java\\tscript:void"', False),
        ("javascript&#58void", False),
        ("data:text/html", False),
        ("file:///home/someone/LICENSE", False),
        ("//example.org/terms", False),
        ("[https://example.org, 'vbscript:x']", False),
    ],
)
def test_a_licence_links_only_to_a_web_page_or_a_file(dense, tmp_path, link, kept):
    source = tiny.edited(dense, tmp_path / "source")
    (source / "README.md").write_text(f"---\nlicense: other\nlicense_link: {link}\n---\n")
    assert inherited_terms(read_checkpoint(source)) == {"license": "other"} | ({"license_link": link} if kept else {})

"""A publisher's card: the long sample, greedy answers, the baseline, the advice, and the model's lineage."""

import re
import shlex
import subprocess

import pytest
import tiny
import yaml
from running import Listener, block_model, cli, cli_json, open_source

import bitwright
from bitwright.calibrate import library
from bitwright.evaluate import answers
from bitwright.evaluate.interval import ratio_interval
from bitwright.evaluate.runtimes import find_scorer
from bitwright.evaluate.text import KINDS, built_in_texts
from bitwright.formats.read.model import open_model
from bitwright.model.run.resident import Form, Holding, resident
from bitwright.pipeline.manifest import load_manifest

pytestmark = pytest.mark.job_steps("runtime")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with the positions for a question and its answer."""
    return tiny.make(tmp_path_factory.mktemp("models") / "roomy", max_position_embeddings=256, num_hidden_layers=1)


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr(answers, "TOKENS", 40)


@pytest.fixture
def no_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", "")


def front_of(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


def test_a_ladder_has_intervals_by_kind_answers_and_the_text_that_was_scored(no_llama_cpp, roomy, out):
    ladder = bitwright.quantize(roomy, out, to="gguf", like=["Q4_0", "F32"], effort="quick")
    small, exact = (rung.comparison.artifacts[0] for rung in ladder.rungs)
    assert ladder.comparison.windows * ladder.comparison.length == 10_240
    assert small.kl_interval_by_kind.keys() == set(KINDS)
    assert all(low < small.kl_by_kind[kind] < high for kind, (low, high) in small.kl_interval_by_kind.items())
    assert exact.kl_interval[1] < small.kl_interval[0]
    assert len(exact.answers.pairs) == exact.answers.same_start == 40
    assert small.answers.same_start < 20
    card = (out / "README.md").read_text()
    assert "| Same first 32 tokens | Never ends |" in card
    assert "<|start|>user\n    {prompt}<|end|>" in card
    assert "The Marrow Valley canal" in (out / "evaluation.txt").read_text()


def test_the_long_sample_shares_no_sentence_with_calibration(dense):
    tokenizer = open_source(dense).tokenizer
    seen = tokenizer.backend.decode(library.library_tokens(tokenizer)) + library._read("validation.txt")
    lines = [line for text in built_in_texts(tokenizer, more=True) for line in re.split(r"\n|\. ", text)]
    assert len(lines) > 500
    assert not [line for line in lines if len(line.strip()) > 45 and line in seen]


def test_the_interval_of_a_ratio_is_paired():
    theirs = [0.1, 0.5, 0.02, 0.3, 0.9, 0.05, 0.2, 0.4]
    assert ratio_interval([kl / 2 for kl in theirs], theirs) == pytest.approx((0.5, 0.5))
    low, high = ratio_interval(theirs[::-1], theirs)
    assert low < 0.7
    assert high > 1.4
    assert ratio_interval(theirs[:3], theirs[:3]) is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"to": "gguf"}, "needs llama-quantize"),
        ({"to": "vllm"}, "Use it with --to gguf or --to mlx"),
        ({"to": "gguf", "max_memory": "8GB"}, "keep to no limit"),
    ],
)
def test_a_baseline_that_cannot_be_made_is_refused_before_measuring(no_llama_cpp, dense, out, options, said):
    heard = Listener()
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.quantize(dense, out, baseline=True, bits=4, reporter=heard, **options)
    assert "Measuring" not in heard.stages


def test_llama_cpps_own_files_stand_beside_a_ladders_and_its_lines_check_the_kl(
    llama_cpp_on_path, roomy, tmp_path, out, calibrated
):
    work = tmp_path / "work"
    ladder = bitwright.quantize(roomy, out, to="gguf", like="Q4_0", bpw=9, baseline=True, work_dir=work, **calibrated)
    ours = ladder.rungs[0].comparison.artifacts[0]
    theirs = ours.baseline.score
    assert ours.baseline.setting == "Q4_0, with an importance matrix from the same text"
    assert ours.runtime == theirs.runtime == theirs.answers.runtime == "llama.cpp"
    assert theirs.ppl_source == pytest.approx(ours.ppl_source)
    assert theirs.bytes == pytest.approx(ours.bytes, rel=0.02)
    assert ours.baseline.ratio_interval[0] < ours.kl / theirs.kl < ours.baseline.ratio_interval[1]
    assert min(ours.answers.tokens_per_second, theirs.answers.tokens_per_second) > 0
    larger = ladder.rungs[1].comparison.artifacts[0]
    assert larger.baseline.score.bytes == pytest.approx(larger.bytes, rel=0.05)
    assert load_manifest(out / "bitwright/roomy-Q4_0").comparison == ladder.rungs[0].comparison
    assert not list(work.rglob("*.gguf"))

    card = (out / "README.md").read_text()
    assert f"| {theirs.kl:.3g} at {theirs.bpw:.2f} |" in card
    assert "llama.cpp&#39;s own" in (out / "bitwright_ladder.svg").read_text()
    original = bitwright.quantize(roomy, tmp_path / "float", to="gguf", bits="float", effort="quick")
    (out / "original.gguf").symlink_to(original.output / "model.gguf")
    for line in re.findall(r"^    (llama-perplexity .*)", card, re.MULTILINE):
        done = subprocess.run([*shlex.split(line), "-t", "1"], cwd=out, capture_output=True, text=True, check=True)
    stated = float(re.search(r"this file's KL is ([\d.e-]+\d)", card)[1])
    # The running mean of the last chunk is read, since llama.cpp may exit before its summary is printed.
    means = re.findall(r"^ *\d+(?: +\S+ ± +\S+){2} +(\S+) ±", done.stdout + done.stderr, re.MULTILINE)
    assert float(means[-1]) == pytest.approx(stated, rel=0.2)


def test_a_baseline_that_its_tool_refuses_leaves_the_output_whole(llama_cpp_on_path, tmp_path, out):
    wide = tiny.make(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    heard = Listener()
    result = bitwright.quantize(wide, out, to="gguf", like="IQ2_XXS", effort="quick", baseline=True, reporter=heard)
    assert result.comparison.artifacts[0].baseline is None
    assert any("has no baseline. llama-quantize failed" in notice for notice in heard.notices)


@pytest.mark.system
def test_mlx_lms_own_files_stand_beside_ours(dense, out, calibrated):
    score = bitwright.quantize(dense, out, bits=4, group_size=32, baseline=True, **calibrated).comparison.artifacts[0]
    assert (score.baseline.tool, score.baseline.setting) == ("mlx-lm", "4 bits in groups of 32")
    assert score.baseline.score.bytes == score.bytes
    assert f"It has {score.kl / score.baseline.score.kl:.2f} times the KL" in (out / "README.md").read_text()


@pytest.mark.parametrize("to", ["gguf", "mlx"])
def test_a_runtime_gives_the_answers_that_the_decoded_files_do(llama_cpp_on_path, roomy, out, to):
    bitwright.quantize(roomy, out, to=to, bits="float", effort="quick")
    asked = answers.questions(open_source(roomy).tokenizer)[:3]
    model = block_model(roomy)
    with resident(model, Holding(Form.FLOAT32)):
        expected = answers.greedy(model, asked, [1], lambda _: None, 6)
    found, speed = find_scorer(open_model(out), "", None).generate([question.ids for question in asked], [1], 6)
    assert [answers.until_stop(ids, [1]) for ids in found] == expected
    assert speed > 0


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("base_model: maker/base", ("maker/base", "finetune")),
        ("base_model: [maker/one, maker/two]", (["maker/one", "maker/two"], "merge")),
        ("base_model: maker/base\nbase_model_relation: quantized", ("maker/base", "quantized")),
        ("base_model: /home/me/secret/base", (None, None)),
        ("base_model: outputs/checkpoint-500", (None, None)),
    ],
)
def test_a_local_fine_tune_descends_from_the_base_that_its_card_names(
    no_llama_cpp, dense, tmp_path, out, stated, expected
):
    source = tiny.edited(dense, tmp_path / "my-tune")
    (source / "README.md").write_text(f"---\n{stated}\n---\n")
    bitwright.quantize(source, out, bits=8, effort="quick")
    front = front_of(out)
    assert (front.get("base_model"), front.get("base_model_relation")) == expected
    assert "\n# my-tune, " in (out / "README.md").read_text()


def test_plan_previews_a_ladder_with_the_sizes_that_each_has_alone(dense, tmp_path):
    options = ("plan", dense, "--to", "gguf", "--effort", "quick")
    sizes = ("--like", "Q8_0", "--like", "Q4_0")
    preview = cli_json(*options, *sizes)
    alone = cli_json(*options, "--like", "Q8_0")
    assert [rung["name"] for rung in preview["rungs"]] == ["Q4_0", "Q8_0"]
    assert preview["rungs"][1]["bytes"] == alone["bytes"] < preview["rungs"][1]["memory_bytes"]
    assert preview["estimate"]["disk_bytes"] > alone["estimate"]["disk_bytes"]
    assert "rungs" not in alone
    assert "a ladder of 2 sizes" in cli(*options, *sizes).output
    assert "has one size" in cli(*options, *sizes, "-o", tmp_path / "plan.json", code=2).output

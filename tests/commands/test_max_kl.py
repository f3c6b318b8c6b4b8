import json
from types import SimpleNamespace

import pytest
from running import cli, cli_json

import bitwright
from bitwright.pipeline import output
from bitwright.pipeline.choosing import AIM, MAX_TRIALS, search


@pytest.mark.families
def test_the_output_meets_the_kl_and_a_smaller_one_does_not(dense, calibrated, tmp_path):
    shared = calibrated | {"work_dir": tmp_path / "work"}
    result = bitwright.quantize(dense, tmp_path / "out", max_kl=0.02, **shared)
    assert result.plan.kl_search.kl <= AIM * 0.02 and result.comparison.artifacts[0].kl <= 0.02
    smaller = bitwright.quantize(dense, tmp_path / "smaller", size=int(0.96 * result.plan.bytes), **shared)
    assert smaller.comparison.artifacts[0].kl > 0.02
    assert bitwright.plan(dense, max_kl=0.02, **shared).tensors == result.plan.tensors


@pytest.mark.families
@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_the_reported_kl_is_of_windows_that_chose_nothing(dense, calibrated, tmp_path, out, monkeypatch, effort):
    def noting(source, artifacts, text, *more, **named):
        scored.append({tuple(window) for window in text.windows.tolist()})
        return compare_models(source, artifacts, text, *more, **named)

    scored, compare_models = [], output.compare_models
    monkeypatch.setattr(output, "compare_models", noting)
    given = calibrated if effort == "standard" else {}
    result = bitwright.quantize(dense, out, to="gguf", max_kl=0.02, effort=effort, **given)
    *trials, reported = scored
    assert trials and len(reported) >= 4 and not any(reported & trial for trial in trials)
    chosen, kl, card = result.plan.kl_search.kl, result.comparison.artifacts[0].kl, (out / "README.md").read_text()
    assert chosen != kl and f"chose the size, at a KL of {chosen:.4g}" in card and f"| KL, mean | {kl:.4g} |" in card
    assert f"{kl:.4g} is {'within' if kl <= 0.02 else 'over'} the 0.02" in card
    bitwright.quantize(dense, tmp_path / "again", plan=result.plan, **given)
    assert scored[-1] == reported


@pytest.mark.usefixtures("output_may_fail")
def test_a_limit_that_the_output_misses_is_a_failure(dense, tmp_path, out):
    bitwright.quantize(dense, tmp_path / "first", to="gguf", max_kl=100, effort="quick")
    stored = json.loads((tmp_path / "first/bitwright_plan.json").read_text())
    stored["kl_search"]["max_kl"] = 1e-4
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    result = cli_json("quantize", dense, "-o", out, "--plan", tmp_path / "plan.json", code=1)
    assert not result["passed"] and "is over the 0.0001" in result["failures"][0]


def test_a_size_that_misses_on_the_closing_windows_gives_way_to_a_larger(dense, out, monkeypatch):
    monkeypatch.setattr("bitwright.pipeline.choosing.AIM", 2.0)  # as if the choosing windows were much the easier
    result = bitwright.quantize(dense, out, max_kl=0.01, effort="quick")
    assert result.passed and result.plan.kl_search.enlarged and 0.003 < result.comparison.artifacts[0].kl <= 0.01
    assert bitwright.load_manifest(out) == result.manifest and "refused one smaller" in (out / "README.md").read_text()


def test_a_lax_kl_gives_the_smallest_file(dense, out):
    result = cli_json("quantize", dense, "-o", out, "--max-kl", 100, "--effort", "quick")
    assert result["bytes"] == bitwright.load_plan(out / "bitwright_plan.json").curve[0][0]


@pytest.mark.parametrize("given", [("--max-kl", 0), ("--max-kl", "nan"), ("--max-kl", 0.1, "--bpw", 4)])
def test_an_unusable_kl_is_refused(dense, out, given):
    assert "--max-kl" in cli("quantize", dense, "-o", out, *given, code=2).stderr


def simulated(truth, max_kl):
    curve, tried = tuple((size, 4.0 ** (-size / 1000)) for size in range(2000, 8001, 100)), []

    def plan_for(size):
        return SimpleNamespace(bytes=size, predicted_loss=4.0 ** (-size / 1000), bpw=8.0, format="mlx")

    def measured(plan):
        tried.append(plan.bytes)
        return truth(plan.bytes / 1000)

    return search(curve, plan_for, measured, max_kl).bytes, len(tried)


@pytest.mark.parametrize(
    "truth", [lambda b: 4.0**-b, lambda b: 3 * 4.0**-b, lambda b: 0.2 * 4.0**-b, lambda b: 2.5**-b]
)
def test_the_search_ends_within_a_percent_however_wrong_the_prediction(truth):
    size, trials = simulated(truth, 0.003)
    assert truth(size / 1000) <= 0.003 < truth(0.99 * size / 1000)
    assert trials < MAX_TRIALS


def test_a_kl_that_no_size_meets_is_an_error():
    with pytest.raises(bitwright.BitwrightError, match=r"largest mlx file .* KL of 0\.01"):
        simulated(lambda bits: 0.01, 0.003)

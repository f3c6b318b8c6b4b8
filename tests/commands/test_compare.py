import subprocess
import sys

import pytest
import tiny
import torch
from running import cli, cli_json, logits
from transformers import AutoTokenizer

import bitwright

ROUTER = "model.layers.1.block_sparse_moe.router.layer.weight"


def test_figures_equal_a_direct_computation(model, out, text):
    bitwright.quantize(model, out, bits=3, effort="quick")
    (score,) = cli_json("compare", model, out, "--text", text, "--windows", 7, "--length", 50)["artifacts"]
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text.read_text(), add_special_tokens=False).input_ids)
    windows = torch.stack([ids[start : start + 50] for start in torch.linspace(0, len(ids) - 50, 7).long()])
    p, q = tiny.whole(model)(windows).logits.detach().log_softmax(-1), logits(out, windows).log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1)
    expected = {
        "kl": kl.mean(),
        "kl_median": kl.quantile(0.5),
        "kl_p99": kl.quantile(0.99),
        "kl_p999": kl.quantile(0.999),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
        "ppl": (-q[:, :-1].gather(2, windows[:, 1:, None]).mean()).exp(),
        "ppl_source": (-p[:, :-1].gather(2, windows[:, 1:, None]).mean()).exp(),
    }
    assert {key: score[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-3)
    by_position = {"0-31": float(kl[:, :32].mean()), "32-49": float(kl[:, 32:].mean())}
    assert score["kl_by_position"] == pytest.approx(by_position, rel=1e-3) and score["kl_by_kind"] is None
    assert score["kl_interval"][0] < score["kl"] < score["kl_interval"][1]
    assert (score["routing"] is None) == (model.name == "dense")


def test_a_fault_that_only_one_kind_of_text_meets_shows_in_that_kind(dense, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(dense)
    (rare,) = tokenizer("é", add_special_tokens=False).input_ids[:1]
    broken = tiny.edited(dense, tmp_path / "broken", lambda stored: stored["model.embed_tokens.weight"][rare].neg_())
    (score,) = bitwright.compare(dense, broken, windows=64).artifacts
    assert list(score.kl_by_kind) == ["prose", "code", "chat", "tools", "languages"]
    assert score.kl_by_kind["languages"] > 1e-3 and score.kl_by_kind["code"] == 0
    assert "KL, tool calls" in cli("compare", dense, broken).stdout


def test_a_model_is_no_distance_from_itself(moe):
    (score,) = bitwright.compare(moe, moe).artifacts
    assert (score.kl, score.kl_forced_routing, score.top1, score.routing, score.bpw) == (0, 0, 1, 1, 32)


def test_forced_routing_separates_rerouting_from_rounding(moe, tmp_path):
    rerouted = tiny.edited(moe, tmp_path / "rerouted", lambda stored: stored[ROUTER].neg_())
    (score,) = bitwright.compare(moe, [rerouted]).artifacts
    assert score.routing_by_layer == {0: 1.0, 1: 0.0}
    assert score.kl > 0.01 and score.kl_forced_routing == 0


def test_several_artifacts_are_ranked(dense, tmp_path):
    for bits in (2, 8):
        bitwright.quantize(dense, tmp_path / f"[red]{bits}", bits=bits, effort="quick")
    table = cli("compare", dense, tmp_path / "[red]2", tmp_path / "[red]8").stdout
    assert [line.split()[-2:] for line in table.splitlines() if "Bits per" in line] == [["9.064", "3.081"]]


def test_unlike_models_are_refused(dense, moe, tmp_path, text):
    retokenized = tiny.edited(dense, tmp_path / "retokenized")
    tiny.save_tokenizer(retokenized, seed=4)
    assert "another tokenizer" in cli("compare", dense, retokenized, code=2).stderr
    assert "differs from" in cli("compare", dense, moe, code=2).stderr
    assert "fewer than --length" in cli("compare", dense, dense, "--text", text, "--length", 10**6, code=2).stderr
    assert "at least one window" in cli("compare", dense, dense, "--windows", 0, code=2).stderr


@pytest.mark.parametrize("arguments", [["--help"], ["quantize", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bitwright", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "bitwright" in result.stdout and not imported & {"torch", "numpy", "transformers"}

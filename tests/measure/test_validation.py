"""The closed form against real rounding, the held-out tokens, and the choices that are made from them."""

import numpy as np
import pytest
import tiny
import torch
from running import block_model, open_source

import bitwright
from bitwright.calibrate.library import VALIDATION_LENGTH, VALIDATION_WINDOWS, library_tokens, validation_windows
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scalar import Scalar
from bitwright.evaluate.text import built_in_texts
from bitwright.measure import measurements, passes
from bitwright.measure.held_out import kind_of, validated_groups
from bitwright.measure.hessians import regularize
from bitwright.measure.sample import with_own_kind
from bitwright.measure.validation import Trials, choose, try_strengths
from bitwright.model.weights.rotation import UNROTATED
from bitwright.progress import Reporter
from bitwright.recipe import Recipe, varied_recipe
from bitwright.solver.hessian import BlockLDL

GENERATOR = torch.Generator().manual_seed(0)
WINDOWS = Windows(torch.randint(3, tiny.VOCABULARY, (8, 64), generator=GENERATOR))
VALIDATION = torch.randint(3, tiny.VOCABULARY, (VALIDATION_WINDOWS, 16), generator=GENERATOR)
STRENGTHS = np.array(Recipe().strengths)


def measured(source, folder, **recipe):
    folder.mkdir(exist_ok=True)
    with varied_recipe(min_gradient_tokens=256, **recipe):
        return passes.measure(block_model(source), WINDOWS, 0, folder, Reporter(), validation=VALIDATION)


@pytest.mark.parametrize("kept_bytes", [10**9, 0], ids=["kept", "rebuilt"])
def test_holding_tokens_out_changes_no_whole_hessian(moe, tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", kept_bytes)
    holding, plain = measured(moe, tmp_path / "holding"), measured(moe, tmp_path / "plain", validated_layers=0)
    inventory = block_model(moe).inventory
    for name in validated_groups(inventory):
        whole = holding.load(name)
        assert tiny.distance(whole.H, plain.load(name).H) < 2e-3 and whole.tokens.equal(plain.load(name).tokens)
        apart, held = holding.load_apart(name)
        if held:
            assert apart.tokens[0] + len(held.x) == whole.tokens[0]
            rest = (held.x.float() * held.weights[:, None]).T @ held.x.float()
            assert tiny.distance(apart.H[0] + rest, whole.H[0]) < 1e-4 < tiny.distance(apart.H[0], whole.H[0])
        assert held or inventory.input_groups()[name][0].stacked
        assert plain.load_apart(name)[1] is None


def test_the_closed_form_is_the_loss_of_real_rounding(dense, tmp_path):
    found, model = measured(dense, tmp_path), block_model(dense)
    name = "model.layers.1.self_attn.v_proj"
    trials = try_strengths(found, model.inventory.input_groups()[name], 0, UNROTATED, model.backend.precision)
    statistics, held = found.load_apart(name)
    x, g = (vectors.float().unflatten(0, VALIDATION.shape) for vectors in (held.x, held.g))

    torch.manual_seed(0)
    codec, W = Scalar(8, 64, torch.float32), torch.randn(1, 400 * g.shape[-1], x.shape[-1])
    plain = codec.search(W, codec.outer_scales(W), BlockLDL.diagonal(torch.ones(1, x.shape[-1])))[0]
    variance = (plain.decode() - W).square().mean()
    for strength, losses in zip(STRENGTHS, trials.by_H, strict=True):
        ldl = BlockLDL.of(regularize(statistics.H, statistics.tokens, strength=strength), codec.group)
        E = (codec.search(W, codec.outer_scales(W), ldl)[0].decode() - W).view(400, g.shape[-1], -1)
        real = torch.einsum("wtr,nrc,wtc->nw", g, E, x).square().sum(1).mean() / variance
        assert sum(losses) == pytest.approx(float(real), rel=0.12)


def trials_around(best, *, output_share=None, windows=(1.0,) * VALIDATION_WINDOWS):
    def losses(least):
        return np.outer(least * np.exp(0.05 * np.log(STRENGTHS / best) ** 2), windows)

    by_H = losses(1.0)
    by_G = [] if output_share is None else losses(output_share * by_H[1, 0] / windows[0]).tolist()
    return Trials(4.0, by_H.tolist(), by_G)


@pytest.fixture
def weights(dense):
    by_name = open_source(dense).inventory.weights
    return [by_name[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in (0, 1)]


@pytest.mark.parametrize(("best", "chosen"), [(0.01, 0.33), (0.8, 0.8), (2.0, 2.0), (100, 9)])
def test_the_best_strength_is_found_between_those_that_were_tried(weights, best, chosen):
    (choice,) = choose((weight, trials_around(best)) for weight in weights).values()
    assert choice.shrinkage == (pytest.approx(chosen), None) and choice.share_of_usual < 1


@pytest.mark.parametrize(("share", "is_used"), [(0.5, True), (0.995, False), (1.3, False)])
def test_an_output_hessian_is_used_only_where_it_gains(weights, share, is_used):
    (choice,) = choose((weight, trials_around(1.0, output_share=share)) for weight in weights).values()
    assert (choice.shrinkage.G is not None) == is_used
    assert choice.factor(0) == pytest.approx(2 * (share if is_used else 1))


def test_one_huge_token_does_not_decide(weights):
    spoiled = trials_around(1.0)
    for losses, huge in zip(spoiled.by_H, (4e6, 3e6, 2e6, 1e6), strict=True):
        losses[3] = huge
    (choice,) = choose([(weights[0], spoiled), (weights[1], trials_around(1.0))]).values()
    assert 0.8 < choice.shrinkage.H < 1.4


def test_the_users_text_gets_half_of_validation_and_no_token_is_lost():
    windows, validation = with_own_kind(WINDOWS, VALIDATION)
    is_own = [any(window[:16].equal(row) for window in WINDOWS.calibration) for row in validation]
    assert is_own == [True, False] * 4
    before, after = (
        torch.cat([w.calibration.flatten(), v.flatten()]) for w, v in ((WINDOWS, VALIDATION), (windows, validation))
    )
    assert before.sort().values.equal(after.sort().values)


def test_the_passages_are_in_neither_the_default_text_nor_the_closing_sample(dense):
    tokenizer = open_source(dense).tokenizer
    windows = validation_windows(tokenizer, VALIDATION_LENGTH)
    assert windows.shape == (VALIDATION_WINDOWS, VALIDATION_LENGTH)
    others = torch.cat([library_tokens(tokenizer), *map(tokenizer.encode, built_in_texts(tokenizer))]).unfold(0, 48, 1)
    assert not any((others == window[100:148]).all(1).any() for window in windows)


def test_a_job_prices_and_rounds_by_its_choices_and_reports_them(model, text, tmp_path, out):
    settings = {"bits": 4, "calibration": text, "tokens": 4096, "work_dir": tmp_path / "work"}
    result = bitwright.quantize(model, out, **settings)
    kinds = {kind_of(name) for name in validated_groups(open_source(model).inventory)}
    assert {chosen.kind for chosen in result.manifest.validation} == kinds
    assert all(kind in (out / "bitwright_report.html").read_text() for kind in kinds)

    with varied_recipe(validated_layers=0):  # The same measurements serve, and nothing is chosen from them.
        usual = bitwright.quantize(model, tmp_path / "usual", **settings)
    assert not usual.manifest.validation
    assert (out / "model.safetensors").read_bytes() != (usual.output / "model.safetensors").read_bytes()
    for ours, theirs in zip(result.plan.tensors, usual.plan.tensors, strict=True):
        if ours.predicted_loss and ours.layer is None:
            assert ours.predicted_loss == theirs.predicted_loss
    assert result.plan.predicted_loss != usual.plan.predicted_loss

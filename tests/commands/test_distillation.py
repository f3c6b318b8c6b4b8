"""Scales that are learned from the source's logits."""

import pytest
import tiny
import torch
from running import Listener, cli, decoded

import bitwright
from bitwright import recipe
from bitwright.backend.precision import Precision
from bitwright.codecs.codec import Tuning
from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scalar import Scalar
from bitwright.pipeline import distilling, estimate, stages
from bitwright.round import distillation
from bitwright.round.tunable import Tunable
from bitwright.solver.hessian import BlockLDL

ROUTER, NORM = "model.layers.0.block_sparse_moe.router.layer.weight", "model.layers.0.input_layernorm.weight"


def kl(result):
    return result.comparison.artifacts[0].kl


@pytest.fixture
def most(text, tmp_path):
    return {"effort": "max", "calibration": text, "tokens": 3072, "work_dir": tmp_path / "work"}


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"bits": 2}),
        ("llama", {"to": "gguf", "bits": 4, "refit": "norms"}),
        ("granitemoe", {"bits": 2, "refit": "norms"}),
        ("gpt_oss", {"bits": 2, "refit": "norms"}),
    ],
)
def test_it_lowers_the_kl_of_other_text_in_the_same_bytes(source_of, family, settings, most, tmp_path, monkeypatch):
    distilled = bitwright.quantize(source_of(family), tmp_path / "distilled", **settings, **most)
    monkeypatch.setattr(stages, "distil_model", lambda _job, _text, _weights, tasks, _folder: tasks)
    plain = bitwright.quantize(source_of(family), tmp_path / "plain", **settings, **most)
    assert kl(distilled) < kl(plain) and distilled.manifest.bytes == plain.manifest.bytes
    assert {tensor.action for tensor in distilled.manifest.tensors} <= {"quantized", "copied", "refitted", "left_out"}


@pytest.mark.families
def test_the_files_lose_what_the_student_did(moe, out, most, monkeypatch):
    def noting(source, rounded, target, floats, lesson, *rest):
        judging = lesson.windows[: distillation.VALIDATION_TOKENS // lesson.windows.shape[1]]
        found.extend([judging, distillation.distil(source, rounded, target, floats, lesson, *rest)])
        return found[-1]

    found = []
    monkeypatch.setattr(distilling, "distil", noting)
    monkeypatch.setattr("bitwright.commands.compare.text_windows", lambda *_: found[0])
    bitwright.quantize(moe, out, bits=3, refit=["norms", "routers"], **most)
    measured, (_, before, after) = bitwright.compare(moe, out, text=most["calibration"]).artifacts[0].kl, found[1]
    assert abs(measured - after) < 0.25 * (before - after)


@pytest.mark.families
def test_long_windows_are_measured_whole_and_learned_from_in_steps(tmp_path, monkeypatch):
    def noting(source, rounded, target, floats, lesson, *rest):
        lengths.append(lesson.windows.shape[1])
        return distillation.distil(source, rounded, target, floats, lesson, *rest)

    lengths, source = [], tiny.make(tmp_path / "source", "qwen3_5_moe", max_position_embeddings=4096)
    monkeypatch.setattr(distilling, "distil", noting)
    monkeypatch.setattr("bitwright.calibrate.windows.LEAST_LONG_WINDOWS", 4)
    most = bitwright.quantize(source, tmp_path / "max", bits=2, effort="max", tokens=4096, refit="norms")
    assert (most.plan.calibration.length, lengths) == (1024, [distillation.STEP_TOKENS])
    assert kl(most) < kl(bitwright.quantize(source, tmp_path / "quick", bits=2, effort="quick"))


@pytest.mark.families
def test_floats_change_only_on_request_and_the_card_says_so(moe, out, most):
    result = bitwright.quantize(moe, out, bits=3, refit="norms", **most)
    actions = {tensor.name: tensor.action for tensor in result.manifest.tensors}
    assert (actions[NORM], actions[ROUTER]) == ("refitted", "copied")
    assert not decoded(out, NORM).equal(decoded(moe, NORM)) and decoded(out, ROUTER).equal(decoded(moe, ROUTER))
    card = (out / "README.md").read_text()
    assert "norms were refitted" in card and "--refit norms" in card


@pytest.mark.families
@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("granitemoe", 2)])
def test_fine_grids_and_experts_are_not_distilled_unasked(source_of, family, bits, out, most, monkeypatch):
    monkeypatch.setattr(stages, "distil_model", lambda *_: pytest.fail("It was distilled."))
    assert bitwright.quantize(source_of(family), out, bits=bits, **most).manifest.bytes


@pytest.mark.families
def test_a_result_that_is_worse_is_undone(dense, tmp_path, most, monkeypatch):
    monkeypatch.setattr(recipe, "_current", recipe.Recipe(distillation_rate=3.0))
    bitwright.quantize(dense, tmp_path / "undone", bits=2, reporter=(listener := Listener()), **most)
    monkeypatch.setattr(estimate, "distillation_bytes", lambda *_: 10**15)
    bitwright.quantize(dense, tmp_path / "skipped", bits=2, reporter=listener, **most)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("undone", "skipped")}) == 1
    assert all(said in " ".join(listener.notices) for said in ("so it is undone", "Distillation is left out"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--refit norms", "Add --effort max"),
        ("--refit routers --effort max", "no routers to refit"),
        ("--refit biases --effort max", "one of: norms, routers"),
        ("--refit norms --effort max --max-disk 5GB", "--max-disk is given"),
    ],
)
def test_a_refit_that_cannot_be_done_is_refused(dense, out, options, message):
    assert message in " ".join(cli("quantize", dense, "--bits", 4, "-o", out, *options.split(), code=2).stderr.split())


@pytest.mark.families
@pytest.mark.parametrize("kind", ["affine", "Q4_0", "Q4_1", "Q2_K", "Q3_K", "IQ4_XS", "IQ1_M", "IQ2_S", "IQ3_XXS"])
def test_tuned_grids_are_stored_as_they_were_learned(kind):
    import gguf

    codec, draws = Scalar(4, 64, torch.float16) if kind == "affine" else ggml_codec(kind), torch.manual_seed(0)
    W, (span, has_offsets) = torch.randn(1, 8, 512, generator=draws), codec.tuning
    rounded, _ = codec.search(W, codec.outer_scales(W), BlockLDL.diagonal(torch.ones(1, 512)))
    gains, offsets = 0.1 * torch.randn(2, 1, 8, 512 // span, generator=draws)
    tuned = codec.tuned(rounded, 1 + gains, offsets) if has_offsets else codec.tuned(rounded, 1 + gains)
    wanted = rounded.decode() * (1 + gains).repeat_interleave(span, -1) + has_offsets * offsets.repeat_interleave(
        span, -1
    )
    stored = tuned.decode()
    if kind != "affine":
        stored = torch.tensor(gguf.dequantize(codec.encode(tuned)["blocks"].numpy(), gguf.GGMLQuantizationType[kind]))
    assert tuned.codes.equal(rounded.codes) and (stored - wanted).norm() < 0.003 * wanted.norm()


def test_the_gradients_are_those_of_the_plain_product():
    draws = torch.manual_seed(0)
    matrix = Tunable(torch.randn(6, 64, generator=draws).bfloat16(), Tuning(32, offsets=True), 0.1, Precision())
    x, seed = torch.randn(2, 5, 64, generator=draws).requires_grad_(), torch.randn(2, 5, 6, generator=draws)
    products = matrix.linear(x), x @ matrix.rows(slice(None)).T
    torch.testing.assert_close(*(torch.autograd.grad(product, [x, *matrix.parameters], seed) for product in products))

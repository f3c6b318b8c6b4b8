"""A rotated model computes what its source does, in Transformers and in the runtimes."""

import pytest
import tiny
import torch
from loaders import mlx_logits
from running import Listener, logits

import bitwright
from bitwright.backend.resources import Resources
from bitwright.measure import hessians
from bitwright.model.weights.rotation import ResidualRotation, rotate
from bitwright.pipeline.source import Source
from bitwright.recipe import varied_recipe

UNTIED = {"tie_word_embeddings": False}


def rotated(source, folder):
    weights = Source(source, Listener(), Resources(), rotate=True).weights
    rotation = weights.find(ResidualRotation)
    changed = {name: rotation.load_stored(weights.untransformed(), name) for name in rotation.rotations}
    return tiny.edited(source, folder, lambda stored: stored.update(changed))


@pytest.mark.parametrize("width", [64, 96, 576, 2880])
def test_it_is_orthogonal_and_flat(width):
    R = rotate(torch.eye(width))
    assert torch.allclose(R @ R.T, torch.eye(width), atol=1e-5) and R.abs().max() <= 1.001 * (2 / width) ** 0.5
    assert torch.allclose(rotate(R, undo=True), torch.eye(width), atol=1e-5)


@pytest.mark.families
@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss"])
@varied_recipe(row_feedback=False)  # G goes through `regularize` too, in the basis in which it was measured.
def test_hessians_are_shrunk_in_the_sources_basis(family, tmp_path, calibrated, monkeypatch):
    """With norms of one, every matrix reads the same there with and without the rotation."""
    made = tiny.make(tmp_path / "made", family, **UNTIED)
    source = tiny.edited(made, tmp_path / "source", lambda stored: [stored[n].fill_(1) for n in stored if "norm" in n])
    seen, regularize = [], hessians.regularize
    monkeypatch.setattr(hessians, "regularize", lambda *a, **k: seen.append(regularize(*a, **k)) or seen[-1])
    for rotates in (False, True):
        bitwright.plan(source, bpw=5, rotate=rotates, work_dir=tmp_path / str(rotates), **calibrated)
    plain, turned = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert len(plain) > 8
    for H in plain:
        assert min(tiny.distance(other, H) for other in turned if other.shape == H.shape) < 0.02


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "phi3", "granitemoe", "olmoe", "gpt_oss", "deepseek_v3", "lfm2_moe", "qwen3_5_moe_text"],
)
@torch.no_grad()
def test_the_logits_and_the_routing_stay(family, tmp_path):
    source = tiny.make(tmp_path / "source", family, **UNTIED)
    turned = rotated(source, tmp_path / "turned")
    assert tiny.distance(tiny.whole(turned)(tiny.IDS).logits, tiny.whole(source)(tiny.IDS).logits) < 1e-4
    before, after = tiny.tensors(source), tiny.tensors(turned)
    assert tiny.distance(after["lm_head.weight"], before["lm_head.weight"]) > 1


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5", "idefics3"])
@torch.no_grad()
def test_a_towers_projectors_turn_with_it(family, tmp_path):
    source, (ids, images) = tiny.make(tmp_path / "source", family, **UNTIED), tiny.qwen_image()
    images = {"pixel_values": torch.randn(1, 1, 3, 16, 16)} if family == "idefics3" else images
    found, expected = (
        tiny.whole(folder)(ids, **images).logits for folder in (rotated(source, tmp_path / "turned"), source)
    )
    assert tiny.distance(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"tie_word_embeddings": True}, "head is tied"),
        ("gemma3_text", UNTIED, "on the way to the residual stream"),
        ("cohere2", UNTIED, "computes something else"),
    ],
)
@torch.no_grad()
def test_where_the_stream_cannot_be_rotated_the_heads_are(name, settings, cause, tmp_path):
    source = tiny.make(tmp_path / "source", name, **settings)
    Source(source, listener := Listener(), Resources(), rotate=True)
    assert cause in listener.notices[0]
    turned = rotated(source, tmp_path / "turned")
    assert tiny.distance(tiny.whole(turned)(tiny.IDS).logits, tiny.whole(source)(tiny.IDS).logits) < 1e-4
    before, after = tiny.tensors(source), tiny.tensors(turned)
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {"v_proj", "o_proj"}


def with_uneven_channels(name, folder, **settings):
    """Return a tied model in which a few columns are huge, and the norms before them as much smaller."""
    offset = float("gemma" in name)

    def spoil(stored):
        for key, value in stored.items():
            if key.endswith("input_layernorm.weight"):
                value[::16] = (value[::16] + offset) / 16 - offset
            elif key.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                value[:, ::16] *= 16

    return tiny.edited(tiny.make(folder / "made", name, tie_word_embeddings=True, **settings), folder / "source", spoil)


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("llama", "gguf"),
        pytest.param("gemma3_text", "mlx", marks=pytest.mark.families),
        pytest.param("granitemoe", "mlx", marks=pytest.mark.families),
        pytest.param("qwen2", "compressed-tensors", marks=pytest.mark.families),
    ],
)
def test_a_tied_model_gets_channel_scales_and_is_told_so_beforehand(name, to, tmp_path, out, calibrated):
    source, settings = with_uneven_channels(name, tmp_path), {"to": to, "bits": 4, **calibrated}
    plain = bitwright.quantize(source, tmp_path / "plain", **settings)
    scaled = bitwright.quantize(source, out, rotate=True, **settings)
    before, after = bitwright.compare(source, [plain.output, out], windows=4).artifacts
    assert after.kl < 0.7 * before.kl
    assert plain.plan.gains["rotate"] == pytest.approx(
        1 - scaled.plan.predicted_loss / plain.plan.predicted_loss, abs=0.15
    )
    assert not scaled.plan.gains and "Channel scales" in (out / "README.md").read_text()
    assert "stream was rotated" not in (out / "README.md").read_text()
    if to == "mlx":
        assert tiny.distance(mlx_logits(out), logits(out)) < 2e-4


def test_llama_cpp_runs_a_gemma_with_channel_scales(converter, llama_cpp_on_path, tmp_path, out, calibrated):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    source = with_uneven_channels("gemma3_text", tmp_path, head_dim=32, query_pre_attn_scalar=32, **layers)
    bitwright.quantize(source, out, to="gguf", bits="Q4_0", rotate=True, **calibrated)
    (score,) = bitwright.compare(source, out, windows=2, runtime=True).artifacts
    assert score.runtime and score.kl == pytest.approx(score.kl_decoded, rel=0.1)


def test_large_columns_then_cost_little_and_the_plan_and_card_remember(dense, tmp_path, out, calibrated):
    def spoil(stored):
        for name in (
            name for name in stored if name.endswith(("embed_tokens.weight", "q_proj.weight", "lm_head.weight"))
        ):
            stored[name][:, 5] *= 8

    source, settings = tiny.edited(dense, tmp_path / "source", spoil), {"work_dir": tmp_path / "work", **calibrated}
    plain = bitwright.quantize(source, tmp_path / "plain", bits=4, **settings)
    turned = bitwright.quantize(source, out, plan=bitwright.plan(source, bits=4, rotate=True, **settings), **settings)
    before, after = bitwright.compare(source, [plain.output, out], windows=4).artifacts
    assert after.kl < 0.85 * before.kl and before.drift_by_layer and not after.drift_by_layer
    assert tiny.distance(mlx_logits(out), logits(out)) < 2e-4
    assert {t.action for t in turned.manifest.tensors if "norm" in t.name} == {"rotated"}
    assert all(words in (out / "README.md").read_text() for words in ("--rotate", "steering vectors"))


@pytest.mark.families
@pytest.mark.parametrize("to", ["mlx", "jang", "gguf", "autoround", "compressed-tensors", "cactus"])
def test_rotated_files_of_every_format_are_compared_with_the_plain_source(to, dense, out):
    settings = {"to": to, "effort": "quick"} | ({"bpw": 6} if to in ("gguf", "cactus") else {"bits": 4})
    made = bitwright.quantize(dense, out, rotate=True, **settings)
    plain = bitwright.quantize(dense, out.with_name("plain"), **settings)
    turned, before = bitwright.compare(dense, [made.output, plain.output], windows=2).artifacts
    assert 0 < turned.kl < 2 * before.kl


def test_a_rotated_gguf_of_another_model_is_still_refused(dense, tmp_path, out):
    other = tiny.edited(dense, tmp_path / "other", lambda stored: stored["model.embed_tokens.weight"].neg_())
    bitwright.quantize(other, out, to="gguf", bpw=6, effort="quick", rotate=True)
    with pytest.raises(bitwright.BitwrightError, match="Name the model that it was made from"):
        bitwright.compare(dense, out, windows=2)


def test_a_plan_suggests_it_where_it_applies(tmp_path):
    for tied in (False, True):
        source = tiny.make(tmp_path / str(tied), hidden_size=512, num_hidden_layers=1, tie_word_embeddings=tied)
        bitwright.plan(source, bits=4, effort="quick", reporter=(listener := Listener()))
        assert any("--rotate" in notice for notice in listener.notices) != tied

import pytest
import tiny
import torch
from running import block_model, logits

import bitwright
from bitwright.measure.probe import probe
from bitwright.pipeline import stages

LAYER = "model.layers.0."


def after_norm(stored):
    stored[f"{LAYER}input_layernorm.weight"][5] *= 100
    for part in "qkv":
        stored[f"{LAYER}self_attn.{part}_proj.weight"][:, 5] /= 100


def within_mlp(stored):
    stored[f"{LAYER}mlp.up_proj.weight"][5] *= 100
    stored[f"{LAYER}mlp.down_proj.weight"][:, 5] /= 100


def within_experts(stored):
    for name in (name for name in stored if name.startswith(f"{LAYER}mlp.experts") and "gate" not in name):
        stored[name][5 if "up_proj" in name else (slice(None), 5)] *= 100 if "up_proj" in name else 0.01


def kl(source, out):
    p, q = (logits(folder).log_softmax(-1) for folder in (source, out))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "outlier"), [("llama", after_norm), ("llama", within_mlp), ("qwen3_moe", within_experts)]
)
def test_quick_effort_fits_its_grids_to_an_outlier_channel(source_of, family, outlier, tmp_path, monkeypatch):
    """Each edit leaves the model's function as it was."""
    source = tiny.edited(source_of(family), tmp_path / "source", outlier)
    settings = {"bits": 4, "group_size": 32, "effort": "quick"}
    plain, probed = (
        bitwright.quantize(folder, tmp_path / name, **settings).output
        for name, folder in (("plain", source_of(family)), ("probed", source))
    )
    monkeypatch.setattr(stages, "probe", lambda *_: {})
    blind = bitwright.quantize(source, tmp_path / "blind", **settings).output
    least = kl(source, plain)
    assert kl(source, blind) > 1.25 * least
    assert kl(source, probed) - least < (kl(source, blind) - least) / 3


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe", "deepseek_v3", *tiny.UNUSUAL])
def test_every_matrix_that_multiplies_has_a_weight_for_each_column(source_of, family):
    model = block_model(source_of(family))
    found = probe(model, lambda _: None)
    input_groups = model.inventory.input_groups()
    assert found.keys() >= {input_group for input_group, (weight, *_) in input_groups.items() if weight.writer}
    for input_group, weights in found.items():
        assert (
            weights.shape == (input_groups[input_group][0].matrices, input_groups[input_group][0].shape[-1])
            and weights.min() > 0
        )
        torch.testing.assert_close(weights.mean(1), torch.ones(len(weights)))

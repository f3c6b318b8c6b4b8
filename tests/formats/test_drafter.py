"""Multi-token prediction in MLX's output, in mlx-vlm's own drafter."""

import pytest
import tiny
import torch
from loaders import mlx_logits, vlm_logits

import bitwright


def with_block(source, folder):
    """A copy of the last layer becomes the block, named as the family's makers name it."""
    config, qwen = tiny.config(source), "qwen" in source.name
    hidden = config.get("text_config", config)["hidden_size"]
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm") if qwen else ("enorm", "hnorm", "shared_head.norm")
    prefix, layer = ("mtp.", "mtp.layers.0.") if qwen else ("model.layers.2.",) * 2

    def add(stored):
        stored |= {layer + n.partition("layers.1.")[2]: t.clone() for n, t in stored.items() if "layers.1." in n}
        stored |= {f"{prefix}{norm}.weight": torch.rand(hidden) for norm in norms}
        stored[f"{prefix}{'fc' if qwen else 'eh_proj'}.weight"] = torch.randn(hidden, 2 * hidden) / 8

    count = {"mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers": 1}
    return tiny.edited(source, folder, add, **({"text_config": config["text_config"] | count} if qwen else count))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "glm_moe_dsa"])
def test_mlx_vlm_drafts_with_the_block_and_the_model_loads_as_without(source_of, tmp_path, out, family):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_vlm.generate import generate_step
    from mlx_vlm.speculative.drafters import load_drafter
    from mlx_vlm.utils import load_model

    source, dropped = with_block(source_of(family), tmp_path / "source"), tmp_path / "dropped"
    result = bitwright.quantize(source, out, bits=8, effort="quick")
    bitwright.quantize(source, dropped, bits=8, effort="quick", drop_mtp=True)
    assert not (dropped / "mtp.safetensors").exists()
    assert all(torch.equal(run(out), run(dropped)) for run in (mlx_logits, vlm_logits))
    assert {t.action for t in result.manifest.tensors if "multi-token" in t.reason} == {"copied"}
    assert bitwright.inspect(out).consistent
    assert [f.code for f in bitwright.audit(out).findings] == [f.code for f in bitwright.audit(dropped).findings]

    (drafter, kind), original = load_drafter(str(out)), tiny.tensors(source)
    loaded = dict(tree_flatten(drafter.parameters()))
    ours, theirs = ("fc", "mtp.fc") if "qwen" in family else ("mtp.eh_proj", "model.layers.2.eh_proj")
    assert loaded[f"{ours}.weight"].tolist() == original[f"{theirs}.weight"].tolist()
    if "qwen" in family:  # shifted once
        assert loaded["norm.weight"].tolist() == (original["mtp.norm.weight"] + 1).tolist()
    model, prompt = load_model(out), mx.array(tiny.IDS[:1, :8].numpy())
    plain, drafted = (
        [int(token) for token, _ in generate_step(prompt, model, None, None, max_tokens=6, temperature=0, **more)]
        for more in ({}, {"draft_model": drafter, "draft_kind": kind})
    )
    assert plain == drafted and drafter.accept_lens


@pytest.mark.families
def test_a_rotation_that_would_miss_the_drafter_is_refused(source_of, tmp_path):
    source = with_block(source_of("qwen3_5"), tmp_path / "source")
    options = {"bits": 8, "effort": "quick", "rotate": True}
    with pytest.raises(bitwright.BitwrightError, match="Add --drop-mtp"):
        bitwright.plan(source, **options)
    for without_drafter in ({"drop_mtp": True}, {"to": "jang"}):
        assert "mtp.fc.weight" in bitwright.plan(source, **options, **without_drafter).left_out

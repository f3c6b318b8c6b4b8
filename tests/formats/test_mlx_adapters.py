"""Adapters of `mlx_lm.lora`, against the same adapters as mlx-lm loads them."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from running import logits

import bitwright
from bitwright.formats.read.model import open_source
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights

mx = pytest.importorskip("mlx.core")
pytest.importorskip("mlx_lm")

CASES = {
    "lora": ("llama", "lora", None),
    "tables": ("llama", "lora", ["model.embed_tokens", "lm_head", "mlp.up_proj"]),
    "dora": ("llama", "dora", ["model.embed_tokens", "self_attn.q_proj", "mlp.down_proj"]),
    "a tied table": ("granitemoe", "lora", ["model.embed_tokens"]),
    "experts": ("qwen3_moe", "lora", None),
    "interleaved experts": ("gpt_oss", "lora", None),
    "vision": ("qwen3_5", "lora", None),
    "full": ("qwen3_5", "full", None),
    "full experts": ("gpt_oss", "full", None),
}


def train(source, folder, kind="lora", keys=None, layers=2):
    """Save an adapter as `mlx_lm.lora` does, with noise in place of training."""
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    mx.random.seed(0)
    model = load_model(source)[0]
    model.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    if kind == "full":
        for layer in model.layers[-layers:]:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
    trained = {
        key: value + 0.03 * mx.random.normal(value.shape) for key, value in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    for file in ("adapters.safetensors", "0000100_adapters.safetensors"):
        mx.save_safetensors(str(folder / file), trained)
    config = {"model": str(source), "fine_tune_type": kind, "num_layers": layers}
    config["lora_parameters"] = None if kind == "full" else parameters
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def logits_in_mlx(source, adapter=None):
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    model = load_model(source)[0]
    if adapter:
        load_adapters(model, adapter).eval()
    return torch.from_numpy(np.array(model(mx.array(tiny.IDS.numpy()))))


@torch.no_grad()
def merged_logits(source, adapter):
    artifact = open_source(source, adapter)
    assert artifact.notices == ()
    model = BlockModel(Weights(artifact))
    stream = model.start(model.record(tiny.IDS))
    for layer in range(model.inventory.layers):
        model.advance(layer, stream)
    with model.loaded("head"):
        return model.head(model.leave(stream))[1]


@pytest.fixture(scope="module")
def in_mlx(source_of, tmp_path_factory):
    """A tiny model in float under MLX's names and settings, since mlx-lm loads few as Transformers saves them."""
    root = tmp_path_factory.mktemp("mlx")

    def get(family):
        if not (root / family).exists():
            bitwright.quantize(source_of(family), root / family, to="mlx", bits=16, effort="quick")
        return root / family

    return get


@pytest.fixture(scope="module")
def adapter(in_mlx, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "adapters"
    return train(in_mlx("llama"), folder, keys=["self_attn.q_proj", "mlp.up_proj"], layers=1)


@pytest.mark.families
@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_gives_the_logits_of_mlx_lm(source_of, in_mlx, case, tmp_path):
    family, kind, keys = CASES[case]
    folder = train(in_mlx(family), tmp_path / "adapters", kind, keys)
    expected = logits_in_mlx(in_mlx(family), folder)
    assert tiny.distance(logits_in_mlx(in_mlx(family)), expected) > 0.02
    for base in (source_of(family), in_mlx(family)):
        assert tiny.distance(merged_logits(base, folder), expected) < 1e-3


def test_an_adapter_finds_its_base_and_is_part_of_the_record(in_mlx, adapter, out):
    result = bitwright.quantize(adapter, out, bits=8, effort="quick")
    assert tiny.distance(logits(out), logits_in_mlx(in_mlx("llama"), adapter)) < 0.03
    assert "adapters.safetensors" in result.plan.source.sha256 and not list(out.glob("*adapter*"))


def test_an_adapter_beside_the_weights_is_merged_only_on_request(dense, adapter, tmp_path):
    both = shutil.copytree(adapter, shutil.copytree(dense, tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(bitwright.BitwrightError, match="may or may not have it fused"):
        open_source(both, None)
    assert merged_logits(both, both).equal(merged_logits(dense, adapter))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_parameters": None}, "scale is unknown"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "at lora_parameters.scale"),
        ({"lora_parameters": {"scale": 0}}, "changes no weight"),
        ({"lora_parameters": {"scale": 1, "keys": ["self_attn.v_proj"]}}, "no factors for any v_proj"),
        ({"fine_tune_type": "dora"}, "not what a dora fine-tune saves"),
        ({"fine_tune_type": "prefix"}, "at fine_tune_type"),
        ({"num_layers": "all"}, "at num_layers"),
    ],
)
def test_a_faulty_config_is_refused(dense, adapter, tmp_path, settings, message):
    file = shutil.copytree(adapter, tmp_path / "faulty") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(bitwright.BitwrightError, match=message):
        assert open_source(dense, file.parent).entries


def test_an_adapter_of_another_model_is_refused(adapter, source_of):
    with pytest.raises(bitwright.BitwrightError, match=r"model that it was trained on.*mlx_lm\.fuse"):
        assert open_source(source_of("qwen3"), adapter).entries

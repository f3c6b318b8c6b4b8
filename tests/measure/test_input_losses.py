"""What llama.cpp's rounding of a matrix's inputs costs: as it is measured, priced and imitated."""

import re

import pytest
import tiny
import torch
from running import block_model

import bitwright
from bitwright.calibrate.windows import Windows
from bitwright.evaluate.serving import rounding_inputs
from bitwright.measure import passes
from bitwright.measure.input_losses import BLOCKS
from bitwright.progress import Reporter

WIDE = {"hidden_size": 256, "intermediate_size": 256, "tie_word_embeddings": False}
WINDOWS = torch.randint(2, tiny.IMAGE, (16, 64), generator=torch.Generator().manual_seed(2))


def with_a_huge_channel(norm, readers, factor):
    """Return an edit that computes the same function, with one channel of a norm's output so many times larger."""

    def edit(tensors):
        tensors[norm][5] *= factor
        for name in tensors:
            if any(reader in name for reader in readers):
                tensors[name][..., 5] /= factor

    return edit


def log_probabilities(model):
    stream = model.start(model.record(WINDOWS))
    for layer in range(model.inventory.layers):
        model.advance(layer, stream)
    features = model.leave(stream).flatten(0, 1)
    with model.loaded("head"):
        return model.head(features[None])[1][0].log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("llama", "lm_head"),
        ("llama", "layers.1.mlp.down_proj"),
        ("llama", "layers.0.self_attn.v_proj"),
        ("llama", "layers.1.mlp.gate_proj"),
        ("mixtral", "layers.1.*gate"),
        ("mixtral", "layers.1.*down"),
    ],
)
@torch.no_grad()
def test_the_measured_loss_is_the_kl_of_really_rounding_those_inputs(family, part, tmp_path):
    source = tiny.make(tmp_path / "source", family, **WIDE)
    model = block_model(source)
    (tmp_path / "work").mkdir()
    measured = passes.measure(model, Windows(WINDOWS), 0, tmp_path / "work", Reporter())
    input_groups = model.inventory.input_groups()
    (name,) = (name for name, (first, *_) in input_groups.items() if re.search(part, first.fills[0]))
    exact = log_probabilities(model).double()
    for block, predicted in zip(BLOCKS, measured.load(name).input_losses.sum(0), strict=True):
        with rounding_inputs(model, dict.fromkeys(input_groups[name], block), {}):
            difference = log_probabilities(model) - exact
        # This is the KL to second order, which float32 resolves better than the KL itself.
        centred = difference - (exact.exp() * difference).sum(-1, keepdim=True)
        assert float(predicted) == pytest.approx(float((exact.exp() * centred**2).sum(-1).mean() / 2), rel=0.25)


def test_a_head_with_a_huge_input_channel_gets_a_type_with_narrow_blocks(tmp_path, calibrated):
    even = tiny.make(tmp_path / "even", **WIDE)
    uneven = tiny.edited(even, tmp_path / "uneven", with_a_huge_channel("model.norm.weight", ["lm_head"], 100))
    settings = {"to": "gguf", "bpw": 5.5, "ignore_speed": True, **calibrated}

    def head_of(plan):
        return next(tensor.scheme for tensor in plan.tensors if tensor.name == "lm_head.weight")

    assert head_of(bitwright.plan(even, **settings)).endswith("_K")
    assert head_of(bitwright.plan(uneven, **settings)) in ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0")


@pytest.fixture
def spiked(tmp_path):
    even = tiny.make(tmp_path / "even", **WIDE)
    return tiny.edited(even, tmp_path / "uneven", with_a_huge_channel("model.norm.weight", ["lm_head"], 100))


def test_without_llama_cpp_the_card_and_the_plan_count_its_rounding(spiked, out, calibrated):
    result = bitwright.quantize(spiked, out, to="gguf", bits="Q6_K", **calibrated)
    (score,) = result.comparison.artifacts
    assert score.imitates_runtime and "as llama.cpp does on a CPU" in (out / "README.md").read_text()
    assert score.kl > 3 * bitwright.compare(spiked, out, windows=4, length=64).artifacts[0].kl
    assert result.plan.predicted_loss == pytest.approx(score.kl, rel=0.35)


@pytest.mark.system
def test_the_imitation_loses_what_a_native_llama_cpp_does(spiked, out, native_llama_cpp):
    (imitated,) = bitwright.quantize(spiked, out, to="gguf", bits="Q6_K", effort="quick").comparison.artifacts
    (real,) = bitwright.compare(spiked, out, runtime=True, windows=2).artifacts
    assert imitated.imitates_runtime and real.runtime == "llama.cpp"
    assert imitated.kl == pytest.approx(real.kl, rel=0.15)

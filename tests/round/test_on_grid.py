"""Weights that are on a grid already, as a quantization-aware checkpoint's are."""

import loaders
import pytest
import tiny
import torch
from running import logits, parts

import bitwright
from bitwright.codecs import recovery
from bitwright.codecs.floats import E2M1
from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scalar import Mxfp4, Scalar, Ternary

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def on_grid(kind, shape, group=32, seed=0):
    """The first groups are zeros, a constant, and some that use few of the levels. Others miss an end by chance."""
    torch.manual_seed(seed)
    count = torch.Size(shape).numel() // group
    codes = (torch.randn(count, group) * 3 + 8).round().clamp(0, 15)
    for row, used in enumerate([(8,), (11,), (5, 8, 14), (9, 10), (0, 15), (2, 8)], 1):
        codes[row] = torch.tensor(used)[torch.randint(len(used), (group,))]
    scales = ((torch.rand(count, 1) + 0.5) * shape[-1] ** -0.5 / 3).half().float()
    values = {
        "symmetric": (codes - 8) * scales * torch.randn(count, 1).sign(),
        "affine": codes * scales - (scales * (7 + torch.rand(count, 1))).half(),
        "mxfp4": torch.tensor(E2M1)[(codes - 1).clamp_min(0).long()] * scales.log2().round().exp2(),
        "ternary": (codes - 8).sign() * 3 * scales.bfloat16(),
    }[kind]
    values[0] = 0
    return (values.bfloat16().float() if kind == "ternary" else values).view(shape)


def trained(source, folder, kind="symmetric", dtype=SINGLE, group=32):
    def snap(stored):
        for seed, (name, value) in enumerate(stored.items()):
            matrix = value.dim() > 1 and "router" not in name
            stored[name] = (on_grid(kind, value.shape, group, seed) if matrix else value).to(dtype)

    return tiny.edited(source, folder, snap, dtype=str(dtype).removeprefix("torch."))


HOLDERS = [
    ("symmetric", ggml_codec("Q4_0")),
    ("symmetric", ggml_codec("Q4_1")),
    ("symmetric", ggml_codec("Q8_0")),
    ("symmetric", Scalar(4, 32, SINGLE)),
    ("symmetric", Scalar(6, 32, HALF)),
    ("affine", ggml_codec("Q4_1")),
    ("affine", Scalar(8, 32, HALF)),
    ("mxfp4", Mxfp4()),
    ("mxfp4", Scalar(5, 32, BRAIN)),
    ("ternary", Ternary(2, 32, HALF)),
    ("ternary", Scalar(2, 32, BRAIN)),
    ("ternary", ggml_codec("Q4_0")),
]


@pytest.mark.parametrize(("kind", "codec"), HOLDERS)
@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("dtype", [SINGLE, HALF, BRAIN])
def test_a_grid_is_recovered(kind, codec, group, dtype):
    W = on_grid(kind, (2, 256, 512), group)
    rounded = codec.recover(W.to(dtype))
    assert codec.holds(rounded)
    errors = (rounded.decode() - W.to(dtype)).view(-1, 32).norm(dim=1)
    assert (errors <= 3 * torch.finfo(dtype).eps * W.view(-1, 32).norm(dim=1)).all()


@pytest.mark.parametrize("codec", dict.fromkeys(codec for _, codec in HOLDERS))
@pytest.mark.parametrize("dtype", [SINGLE, BRAIN])
def test_ordinary_weights_are_ruled_out_on_a_few_groups(codec, dtype, monkeypatch):
    seen, real = [], recovery._recover_groups
    monkeypatch.setattr(recovery, "_recover_groups", lambda w, *rest: seen.append(len(w)) or real(w, *rest))
    torch.manual_seed(0)
    for W in (torch.randn(64, 512), torch.randn(64, 512) ** 3, torch.rand(64, 512)):
        assert codec.recover(W.to(dtype)) is None
    assert set(seen) == {32}


def test_a_grid_that_the_type_cannot_hold_is_not_claimed():
    symmetric = on_grid("symmetric", (64, 256))
    for codec in (Scalar(3, 32, HALF), Scalar(4, 64, HALF), Mxfp4(), ggml_codec("Q4_K"), ggml_codec("IQ4_NL")):
        assert codec.recover(symmetric) is None
    assert ggml_codec("Q4_0").recover(on_grid("affine", (64, 256))) is None
    for value in (0.0123, torch.nan):
        symmetric[-1, -1] = value
        assert ggml_codec("Q4_0").recover(symmetric) is None


@pytest.mark.parametrize("effort", ["quick", "standard", "max"])
@pytest.mark.families
def test_mlx_runs_the_same_model(model, tmp_path, out, calibrated, effort):
    source = trained(model, tmp_path / "source")
    settings = {} if effort == "quick" else calibrated
    result = bitwright.quantize(source, out, bits=4, group_size=32, effort=effort, **settings)
    assert tiny.distance(loaders.mlx_logits(out), logits(source)) < 1e-5
    assert result.plan.predicted_loss == 0 and {part.error for part in parts(result.manifest)} == {0}


def test_a_checkpoint_in_bfloat16_loses_only_the_rounding_of_its_scales(dense, tmp_path, out):
    source = trained(dense, tmp_path / "source", dtype=BRAIN)
    result = bitwright.quantize(source, out, bits=4, group_size=32, effort="quick")
    assert max(part.error for part in parts(result.manifest)) < 2**-8


@pytest.mark.parametrize(
    ("to", "kind", "group", "bpw", "scheme"),
    [
        ("mlx", "symmetric", 32, 7, "4/32"),
        ("mlx", "affine", 128, 7, "4/128"),
        ("mlx", "mxfp4", 32, 7, "mxfp4"),
        ("jang", "affine", 64, 7, "4/64"),
        ("gguf", "symmetric", 32, 4.6, "Q4_0"),
        ("gguf", "affine", 64, 7, "Q4_1"),
        ("autoround", "symmetric", 32, 16, "4/32"),
        ("compressed-tensors", "symmetric", 256, 16, "4/128"),
    ],
)
@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.families
def test_a_budget_finds_the_grid(tmp_path, out, calibrated, to, kind, group, bpw, scheme, effort):
    wide = tiny.make(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    source = trained(wide, tmp_path / "source", kind, group=group)
    result = bitwright.quantize(source, out, to=to, bpw=bpw, effort=effort, **calibrated)
    assert {tensor.scheme for tensor in result.plan.tensors} == {scheme, "float"}
    assert result.plan.predicted_loss == 0 and max(part.error for part in parts(result.manifest)) < 1e-6


@pytest.mark.families
def test_max_effort_does_not_shift_them_for_the_errors_of_others(dense, tmp_path, out, calibrated):
    source = trained(dense, tmp_path / "source")
    result = bitwright.quantize(source, out, bits="4/32", pins=["*up_proj=2", "*v_proj=2"], effort="max", **calibrated)
    errors = {part.planned: part.error for part in parts(result.manifest)}
    assert {name.split(".")[-2] for name, error in errors.items() if error} == {"up_proj", "v_proj"}

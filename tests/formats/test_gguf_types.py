"""Each of GGUF's number types, and the choice among them."""

import gguf
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from running import open_source

import bitwright
from bitwright.allocate.speed import DEAREST, DEAREST_FOR_CPU, SLOWEST, _with_tq2_for_tq1
from bitwright.allocate.units import Unit
from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scheme import GGUF_TYPES, parse_scheme
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.presets import preset_times, weight_times
from bitwright.measure.hessians import regularize
from bitwright.solver.hessian import BlockLDL


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("wide") / "source", hidden_size=256, intermediate_size=512)


def stored(folder):
    tensors = gguf.GGUFReader(folder / "model.gguf").tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors if len(t.shape) > 1}


@pytest.mark.parametrize("scheme", [scheme for scheme in GGUF_TYPES if scheme.name not in ("Q1_0", "Q2_0")], ids=str)
@settings(max_examples=6)
@given(st.integers(0, 2**32), st.sampled_from([1e-6, 0.02, 30.0]), st.booleans())
def test_bytes_decode_to_exactly_what_the_solver_chose(scheme, seed, size, feedback):
    torch.manual_seed(seed)
    codec, W, x = ggml_codec(scheme.name), size * torch.randn(2, 6, 512) * torch.rand(512), torch.randn(2, 600, 512)
    W[0, 0], W[0, 1], W[0, 2, :32] = 0, W[0, 1].abs() + size, size
    H = regularize(x.mT @ x, torch.tensor([600, 600]))
    metric = (
        BlockLDL.of(H, codec.group, vector_dim=codec.vector_dim) if feedback else BlockLDL.diagonal(torch.rand(2, 512))
    )
    rounded, _ = codec.search(W, codec.outer_scales(W), metric, descents=2)
    decoded = gguf.dequantize(codec.encode(rounded)["blocks"].numpy(), gguf.GGMLQuantizationType[scheme.name.upper()])
    assert np.array_equal(decoded, rounded.decode().numpy())
    bits = np.log2(3) if scheme.name.startswith("TQ") else scheme.bits
    assert size < 1e-3 or tiny.distance(rounded.decode()[1], W[1]) < 2.2 * 2.0**-bits


@pytest.mark.families
@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0", None])
@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_ternary_weights_are_kept_exactly(wide, tmp_path, out, calibrated, kind, effort):
    def make_ternary(tensors):
        for value in (value for value in tensors.values() if value.dim() == 2):
            scales = (torch.rand(len(value), 1) / 16).half().float()
            value.copy_(torch.randint(-1, 2, value.shape) * scales)

    source = tiny.edited(wide, tmp_path / "ternary", make_ternary)
    size = {"bits": kind} if kind else {"bpw": 2.4, "ignore_speed": True}
    bitwright.quantize(source, out, to="gguf", effort=effort, **size, **calibrated)
    found = stored(out)
    kinds = {stored_kind for stored_kind, values in found.values() if values.shape[-1] % 256 == 0}
    assert kinds == {kind} if kind else kinds <= {"TQ1_0", "TQ2_0"}
    assert np.array_equal(
        found["blk.1.ffn_down.weight"][1], tiny.tensors(source)["model.layers.1.mlp.down_proj.weight"]
    )


def test_a_budget_with_room_takes_the_ternary_type_that_more_backends_run():
    units = [Unit((), (parse_scheme("TQ1_0"), parse_scheme("TQ2_0")))] * 2
    options = [[(54, 0.0), (66, 0.0)]] * 2
    assert [_with_tq2_for_tq1(units, options, [0, 0], budget) for budget in (119, 120, 132)] == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(("bits", "kind"), [(2, "Q2_K"), (3, "Q3_K"), (4, "Q4_K"), ("iq2_xs", "IQ2_XS")])
def test_bits_name_a_type(wide, bits, kind):
    plan = bitwright.plan(wide, to="gguf", bits=bits, effort="quick")
    assert {tensor.scheme for tensor in plan.tensors} == {kind, "float"}


@pytest.mark.families
def test_a_budget_goes_below_two_bits_and_loses_less_as_it_grows(wide, tmp_path, calibrated):
    sizes = [1.8, 2.4, 3.2]
    ladder = bitwright.quantize(wide, tmp_path / "out", to="gguf", bpw=sizes, **calibrated)
    manifests = sorted((rung.manifest for rung in ladder.rungs), key=lambda manifest: manifest.bpw)
    assert all(0.97 * size < manifest.bpw <= size for size, manifest in zip(sizes, manifests, strict=True))
    losses = sorted((rung.plan.bpw, rung.plan.predicted_loss) for rung in ladder.rungs)
    assert losses[0][1] > 1.5 * losses[1][1] > 1.5**2 * losses[2][1]


@pytest.mark.families
@pytest.mark.parametrize("preset", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q4_0"])
def test_speed_costs_little_by_default_and_stays_near_the_presets_for_a_cpu(tmp_path, preset):
    source = tiny.make(tmp_path / "deep", hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    inventory = open_source(source).inventory

    def slowness(plan):
        rounded = [tensor for tensor in plan.tensors if tensor.scheme != "float"]
        times = sum(weight_times(inventory, inventory.weights[t.name], t.scheme) for t in rounded)
        return (times / preset_times(inventory, preset, 0)).max()

    usual, for_cpu, free = (
        bitwright.plan(source, to="gguf", like=preset, effort="quick", **options)
        for options in ({}, {"hardware": "cpu"}, {"ignore_speed": True})
    )
    assert slowness(for_cpu) <= SLOWEST < slowness(free)
    assert free.predicted_loss <= for_cpu.predicted_loss <= 1.02 * DEAREST_FOR_CPU * free.predicted_loss
    assert slowness(usual) <= slowness(free)
    assert free.predicted_loss <= usual.predicted_loss <= DEAREST * free.predicted_loss


@pytest.mark.parametrize(
    ("to", "hardware", "said"), [("gguf", "hopper", "is for vLLM"), ("autoround", "cpu", "Use it with --to gguf")]
)
def test_a_cpu_is_for_gguf_and_a_gpu_for_servers(wide, to, hardware, said):
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.plan(wide, to=to, bpw=4.5, effort="quick", hardware=hardware)


def test_experts_count_by_how_often_they_run_and_lookups_not_at_all(source_of):
    inventory = open_source(source_of("qwen3_moe")).inventory
    stack = next(weight for weight in inventory.weights.values() if weight.stacked)
    times = {name: weight_times(inventory, weight, "Q8_0")[0] for name, weight in inventory.weights.items()}
    assert not inventory.tied and not times[inventory.graph.embedding].any()
    assert times[inventory.graph.head][0] == 0 < times[inventory.graph.head][1]
    met = stack.parameters * inventory.top_k / inventory.experts
    assert times[stack.name][1] / met == pytest.approx(
        times[inventory.graph.head][1] / inventory.weights[inventory.graph.head].parameters, rel=0.4
    )


def test_only_gguf_has_speeds_to_ignore(wide):
    with pytest.raises(bitwright.BitwrightError, match="--ignore-speed is for GGUF"):
        bitwright.plan(wide, bpw=4.5, effort="quick", ignore_speed=True)


def test_q2_0_is_stored_as_its_reader_decodes_it(dense, out):
    """The gguf package lacks this type."""
    torch.manual_seed(0)
    codec, W = ggml_codec("Q2_0"), torch.randn(1, 8, 192)
    quantized, _ = codec.search(W, codec.outer_scales(W), BlockLDL.diagonal(torch.ones(1, 192)))
    blocks = codec.encode(quantized)["blocks"][0].numpy().reshape(-1, 18)
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64)
    assert np.array_equal(blocks[:, :2].copy().view(np.float16) * (codes - 1.0), quantized.decode().view(-1, 64))
    assert tiny.distance(quantized.decode(), W) < 0.4
    for bits in (1, 2):  # It stands in for no other type.
        assert "Q2_0" not in {t.scheme for t in bitwright.plan(dense, to="gguf", bits=bits, effort="quick").tensors}
    result = bitwright.quantize(dense, out, to="gguf", bits="Q2_0", effort="quick")
    assert "Q2_0" in result.manifest.requirements["llama.cpp"] and "Q2_0" in result.manifest.cautions["Ollama"]


def test_the_pinned_llama_cpp_runs_q2_0(native_llama_cpp, dense, out):
    bitwright.quantize(dense, out, to="gguf", bits="Q2_0", effort="quick")
    (score,) = bitwright.compare(dense, out, windows=4, runtime=True).artifacts
    assert score.runtime and score.kl == pytest.approx(score.kl_decoded, rel=0.05)


def test_fp4_tensors_forbid_4_bit_activations_and_name_the_backend_that_lacks_them(dense, out):
    bitwright.quantize(dense, out, to="gguf", bits="NVFP4", pins=["*o_proj*=MXFP4", "lm_head*=Q8_0"], effort="quick")
    model = open_either(out)
    names = [name for name, tensor in model.tensors.items() if tensor.kind.endswith("FP4")]
    assert model.get("general.tensor_extra.name") == names and "output.weight" not in names
    assert model.get("general.tensor_extra.prec_a4") == [False] * len(names)
    assert "NVFP4 on Metal" in (out / "README.md").read_text()

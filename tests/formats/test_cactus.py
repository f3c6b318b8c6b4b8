import json
import os

import pytest
import tiny
import torch
from running import block_model, cli, decoded, logits
from safetensors.torch import load_file

import bitwright
from bitwright.codecs.scheme import FLOAT
from bitwright.formats.cactus.format import Cactus
from bitwright.formats.cactus.layout import DENSE_ROTATION, INTERLEAVED, TensorFileLayout
from bitwright.formats.cactus.names import ADAPTERS, file_name
from bitwright.formats.cactus.tensor_file import CactusCodec, decode_file, encode_cq
from bitwright.formats.options import Options
from bitwright.model.weights.binding import take_inventory
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.solver.grid import QuantizedTensor

BIAS = "model.layers.1.feed_forward.expert_bias"


def rows(folder):
    return json.loads((folder / "conversion_manifest.json").read_text())


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("cactus")
    source = tiny.make(root / "source", "lfm2_moe", bias=(34.0, 34.6), hidden_size=128, tie_word_embeddings=False)
    return bitwright.quantize(source, root / "out", to="cactus", bpw=4.6, calibration=text, tokens=4096).output


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
@pytest.mark.parametrize("flags", [0, INTERLEAVED, DENSE_ROTATION])
def test_files_follow_the_layouts_formulae(bits, flags):
    torch.manual_seed(bits)
    group = 64 if flags == DENSE_ROTATION else 32
    codes, norms = torch.randint(1 << bits, (8, 64), dtype=torch.uint8), torch.randn(8, 64 // group).half().float()
    basis = Basis((torch.rand(64) + 0.5).half().float(), random_signs(group)[:, None] * hadamard(group))
    layout = TensorFileLayout(f"CQ{bits}", (8, 64), group, flags)
    rounded = QuantizedTensor(codes, norms, 0 * norms, CactusCodec.of(layout).levels)
    content = encode_cq(layout, CactusCodec.of(layout).encode(rounded), basis).numpy().tobytes()
    stream = int.from_bytes(content[-layout.data_bytes :], "little")
    for n, k in torch.cartesian_prod(torch.arange(8), torch.arange(64)).tolist():
        j, r, start = k % group, n % 4, 4 * group * (n // 4 * (64 // group) + k // group)
        within = {4: 32 * (j // 8) + 8 * r + 2 * (j % 4) + j // 4 % 2, 1: 32 * (j // 8) + 8 * r + j % 8}
        field = start + within.get(bits, 16 * (j // 4) + 4 * r + j % 4) if flags == INTERLEAVED else 64 * n + k
        assert stream >> (bits * field) & ((1 << bits) - 1) == codes[n, k]
    assert len(content) == layout.file_bytes
    torch.testing.assert_close(decode_file(content, ""), basis.backward(rounded.decode()))


@pytest.mark.parametrize("family", ADAPTERS)
def test_every_family_reads_back_close(source_of, family, out):
    result = bitwright.quantize(source_of(family), out, to="cactus", bits=4, tokens=512)
    assert result.plan.bytes == sum((out / row["output_file"]).stat().st_size for row in rows(out))
    ours, theirs = (block_model(folder).weights for folder in (out, source_of(family)))
    for name, weight in theirs.inventory.weights.items():
        read = ours.load(ours.inventory.weights[name])
        assert "expert_bias" in name or tiny.distance(read, theirs.load(weight)) < (0.2 if weight.quantizable else 0.01)
    assert result.comparison and bitwright.inspect(out).consistent
    assert f"cactus convert {source_of(family)} {out}" in result.next_step


def test_a_bundle_has_bits_per_expert_and_all_its_files(bundle):
    by_file = {row["output_file"].removesuffix(".weights"): row for row in rows(bundle)}
    assert len({by_file[f"layer_1_moe_expert_{expert}_w2"]["bits"] for expert in range(8)}) > 1
    assert [by_file[name]["precision"] for name in ("layer_0_conv_depthwise", "layer_1_moe_router")] == ["INT8", "FP16"]
    assert 0.99 * 4.6 < bitwright.load_manifest(bundle).bpw <= 4.6
    assert {"model_type=lfm2", "hidden_dim=128", "rope_theta=37.0"} <= set((bundle / "config.txt").read_text().split())
    assert (bundle / "vocab.txt").read_text().startswith("0\t<|start|>\n1\t<|end|>\n")
    for file in (
        "weights_manifest.json",
        "merges.txt",
        "special_tokens.json",
        "tokenizer_config.txt",
        "chat_template.jinja2",
    ):
        assert (bundle / file).stat().st_size


def test_biases_are_centred_before_they_become_fp16(bundle):
    original, stored = decoded(bundle.parent / "source", BIAS), decoded(bundle, BIAS)
    torch.testing.assert_close(stored, original - original.sort().values[4], atol=3e-4, rtol=0)


@pytest.mark.families
def test_calibration_beats_plain_rounding(bundle, tmp_path):
    source = bundle.parent / "source"
    bitwright.quantize(source, tmp_path / "quick", to="cactus", bpw=4.6, effort="quick")
    assert tiny.distance(logits(bundle), logits(source)) < tiny.distance(logits(tmp_path / "quick"), logits(source))


def test_refusals(moe, bundle, tmp_path, out):
    assert "graphs only for" in cli("quantize", moe, "--to", "cactus", "-o", out, "--bits", 4, code=2).stderr
    assert "no equivalent" in cli("convert", bundle, "--to", "autoround", "-o", out, code=2).stderr
    with pytest.raises(bitwright.BitwrightError, match="damaged"):
        decode_file((bundle / "output_norm.weights").read_bytes()[:-1], "output_norm.weights")


def test_cactuss_own_decoder_agrees(bundle, monkeypatch):
    """Optional, because of its licence. CACTUS_SOURCE names the unpacked cactus-compute source distribution."""
    if "CACTUS_SOURCE" not in os.environ:
        pytest.skip("CACTUS_SOURCE is not set")
    monkeypatch.setenv("CACTUS_NO_CLOUD_TELE", "1")
    monkeypatch.setenv("CACTUS_DISABLE_CLOUD_HANDOFF", "1")
    monkeypatch.syspath_prepend(os.environ["CACTUS_SOURCE"])
    from cactus.convert.export.qdq import dequantize_path

    for path in bundle.glob("*.weights"):
        ours = decode_file(path.read_bytes(), path.name).float()
        torch.testing.assert_close(
            dequantize_path(path, torch.float32, 64)[0].view_as(ours), ours, atol=1e-5, rtol=1e-4
        )


def test_the_samples_decode(samples):
    expected = load_file(samples / "cactus/expected.safetensors")
    for path in (samples / "cactus").glob("*.weights"):
        ours = decode_file(path.read_bytes(), path.name).float()
        torch.testing.assert_close(ours, expected[f"{path.stem}.decoded"].view_as(ours), atol=1e-6, rtol=0)


def test_the_samples_names_roles_and_sizes(samples):
    from bitwright.store.header import TensorInfo

    sample = json.loads((samples / "cactus/conversion_manifest.json").read_text())
    config = {
        "model_type": "lfm2_moe",
        "vocab_size": 128000,
        "num_hidden_layers": 24,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    }
    config["layer_types"] = ["full_attention" if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)]
    tensors = {row["source_name"]: TensorInfo("BF16", tuple(row["shape"])) for row in sample}
    target, ours = Cactus(take_inventory(config, tensors), Options()), {}
    for weight in target.inventory.weights.values():
        scheme = target.candidates(weight)[-1] if weight.quantizable else FLOAT
        for index, name in enumerate(weight.sources):
            layout = target.layout(weight, scheme)
            ours[name] = (
                file_name(target.graph, weight, index if weight.stacked else None),
                layout.precision,
                layout.file_bytes,
            )
    assert ours == {row["source_name"]: (row["output_file"], row["precision"], row["bytes"]) for row in sample}
    assert len(ours) == 2302

"""JANG bundles in the real vMLX."""

import json
from functools import cache

import loaders
import pytest
import ternary
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import Listener, cli, decoded, logits, parts
from safetensors.torch import load_file

import bitwright
from bitwright.codecs.packing import pack_trits, unpack_bits, unpack_trits
from bitwright.solver.basis import Basis, hadamard
from bitwright.solver.grid import QuantizedTensor

MIXED = ["*q_proj=2/64", "*k_proj=4/32", "*v_proj=8/32", "*down_proj=3/32"]
TEXT = ["llama", "qwen3_moe", "qwen3_5_text", "glm4_moe", "granitemoe", "gemma3_text"]
PRISM_PACKS = ["pack", "pack_with_signs"]
CASES = [*TEXT, "qwen3_5", "qwen3_5_moe", "rotated", "already_ternary", *PRISM_PACKS]
_WIDE = {"hidden_size": 512, "intermediate_size": 512}
#: Models whose residual stream passes 65,504: a family, its dtype, its sizes, and the options.
LARGE_ACTIVATIONS = {
    "large": ("gemma3_text", torch.bfloat16, {}, {}),
    "large_float32": ("gemma3_text", torch.float32, {}, {}),
    "large_converted": ("gemma3_text", torch.bfloat16, {}, {"to": "mlx"}),
    "large_rotated": ("qwen3_5", torch.bfloat16, _WIDE, {"hadamard": 512}),
    "large_ternary": ("qwen3_5", torch.bfloat16, _WIDE, {"pins": ["*embed_tokens=ternary", "*gate_proj=ternary"]}),
}


def amplify(stored):
    """Every weight stays within float16. Gemma multiplies its embedding by the square root of its width."""
    for name, value in stored.items():
        if name == "model.embed_tokens.weight":
            value.mul_(30_000 / value.abs().max())
        elif name.endswith(("mlp.up_proj.weight", "mlp.down_proj.weight")):
            value.mul_(1000)


def write_large_activations(case, folder):
    family, dtype, sizes, options = LARGE_ACTIVATIONS[case]
    made = tiny.make(folder.with_name("made"), family, dtype, tie_word_embeddings=False, **sizes)
    source = tiny.edited(made, folder.with_name("source"), amplify)
    output = folder.with_name("mlx") if "to" in options else folder
    bitwright.quantize(source, output, bits=8, effort="quick", **{"to": "jang"} | options)
    if "to" in options:
        bitwright.convert(output, folder, to="jang")


def write_bundle(case, folder, source_of):
    """Write the bundle of a case into `folder`, and what it was made from beside it."""
    quick = {"to": "jang", "effort": "quick"}
    if case in LARGE_ACTIVATIONS:
        write_large_activations(case, folder)
    elif case == "rotated":
        pins = ["*up_proj=ternary", "*gate_proj=1/128"]
        bitwright.quantize(source_of("wide_vl"), folder, to="jang", bits=4, pins=pins, hadamard=512, tokens=1024)
    elif case == "already_ternary":
        source = ternary.float_model(source_of("wide_vl"), folder.with_name("float"))
        bitwright.quantize(source, folder, bits=4, **quick)
    elif case in PRISM_PACKS:
        pack = folder.with_name("mlx")
        torch.save(ternary.prism_pack(source_of("wide_vl"), pack, case == "pack"), folder.with_name("plain.pt"))
        cli("convert", pack, "--to", "jang", "-o", folder, "--set", "vision_tower.*=6/128")
    else:
        bitwright.quantize(source_of(case), folder, bits=5, pins=MIXED, **quick)
    if "vision_config" in tiny.config(folder):
        tiny.save_qwen_processor(folder)


def described(folder):
    return json.loads((folder / "jang_config.json").read_text())


@pytest.fixture(scope="module")
def bundle_of(source_of, tmp_path_factory):
    """Return a function that gives the folder of a case's bundle, and makes each only once."""

    @cache
    def bundle(case):
        folder = tmp_path_factory.mktemp("jang") / case
        write_bundle(case, folder, source_of)
        return folder

    return bundle


@pytest.fixture(scope="module")
def vmlx():
    with loaders.Subprocess(loaders.vmlx) as process:
        yield process


@pytest.mark.parametrize("case", ["llama", *(pytest.param(case, marks=pytest.mark.families) for case in CASES[1:])])
def test_vmlx_matches_our_reader(bundle_of, vmlx, case):
    ours, theirs = logits(bundle_of(case)), vmlx.logits(bundle_of(case))
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.02
    assert bitwright.inspect(bundle_of(case)).consistent and bitwright.audit(bundle_of(case)).passed


@pytest.mark.families
def test_the_bundle_declares_what_it_needs(bundle_of):
    runtime = described(bundle_of("rotated"))["runtime"]
    assert all(value for key, value in runtime.items() if key.startswith("requires"))
    assert not any(
        value for key, value in described(bundle_of("llama"))["runtime"].items() if key.startswith("requires")
    )
    assert described(bundle_of("rotated"))["capabilities"]["cache_type"] == "hybrid"
    assert described(bundle_of("llama"))["chat"]["stop_token_ids"] == [1]
    assert "tool_parser" not in described(bundle_of("llama"))["capabilities"]


@pytest.mark.families
def test_ternary_weights_are_found_and_repacked_while_the_tower_takes_six_bits(bundle_of):
    manifest, name = (
        bitwright.load_manifest(bundle_of("already_ternary")),
        "model.language_model.layers.1.mlp.up_proj.weight",
    )
    assert decoded(bundle_of("already_ternary"), name).equal(
        decoded(bundle_of("already_ternary").with_name("float"), name)
    )
    assert [tensor.action for tensor in manifest.tensors if tensor.name == name] == ["repacked"]
    assert {part.scheme[0] for part in parts(manifest) if "visual" in part.planned} == {"6", "f"}


@pytest.mark.families
@pytest.mark.parametrize("case", PRISM_PACKS)
def test_a_prism_pack_is_repacked_without_loss(bundle_of, case):
    for name, plain in torch.load(bundle_of(case).with_name("plain.pt")).items():
        ours = name.replace("language_model.model", "model.language_model").removeprefix("language_model.")
        torch.testing.assert_close(decoded(bundle_of(case), ours), plain, atol=1e-6, rtol=0)
        assert tiny.tensors(bundle_of(case))[name].dtype == torch.uint8
    assert described(bundle_of(case))["quantization"]["bit_widths_used"] == [2, 6]
    assert bitwright.load_manifest(bundle_of(case)).comparison.artifacts[0].kl < 1e-5


@pytest.mark.families
def test_ternary_goes_to_mlx_and_back(bundle_of, tmp_path):
    bitwright.convert(bundle_of("already_ternary"), tmp_path / "mlx", to="mlx")
    bitwright.convert(tmp_path / "mlx", tmp_path / "jang", to="jang")
    first, second = tiny.tensors(bundle_of("already_ternary")), tiny.tensors(tmp_path / "jang")
    assert first.keys() == second.keys() and all(
        first[name].equal(second[name]) for name in first if "norm" not in name
    )
    assert tiny.distance(loaders.vlm_logits(tmp_path / "mlx"), logits(bundle_of("already_ternary"))) < 0.02


@pytest.mark.families
def test_the_solver_works_in_the_rotated_basis(source_of, tmp_path):
    def spike(stored):
        for name in (name for name in stored if name.endswith("mlp.up_proj.weight")):
            stored[name][:, ::37] *= 12

    source = tiny.edited(source_of("wide_vl"), tmp_path / "source", spike)
    settings = {
        "to": "jang",
        "bits": "float",
        "pins": ["*up_proj=3/128"],
        "tokens": 2048,
        "work_dir": tmp_path / "work",
    }
    plain, rotated = (
        bitwright.quantize(source, tmp_path / str(block), hadamard=block, **settings).comparison.artifacts[0].kl
        for block in (None, 512)
    )
    assert rotated < 0.8 * plain


def test_rounding_to_ternary_says_what_it_costs(source_of):
    listener = Listener()
    bitwright.plan(source_of("wide_vl"), to="jang", bits="ternary", effort="quick", reporter=listener)
    assert "usually ruined" in listener.notices[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bits", "ternary"], "only for vision-language"),
        (["--bits", 1], "only for vision-language"),
        (["--bits", 4, "--hadamard", 512], "only for vision-language"),
        (["--bits", 4, "--hadamard", 64], "512, 1024"),
        (["--bits", 4, "--hadamard", 512, "--to", "mlx"], "would ignore the rotation"),
    ],
)
def test_what_vmlx_cannot_load_is_refused(dense, out, arguments, message):
    assert message in cli("quantize", dense, "-o", out, "--to", "jang", *arguments, code=2).stderr


@pytest.mark.families
def test_a_rotation_is_applied_or_refused_but_never_ignored(bundle_of, tmp_path, out):
    def lose_signs(stored):
        del stored["language_model.lm_head.signs"]

    rotated = bundle_of("rotated")
    assert "silently ignore" in cli("convert", rotated, "--to", "mlx", "-o", out, code=2).stderr
    undeclared = tiny.edited(rotated, tmp_path / "undeclared", hadamard=None)
    (undeclared / "jang_config.json").unlink()
    legacy = tiny.edited(bundle_of("llama"), tmp_path / "legacy")
    (legacy / "jang_config.json").write_text(json.dumps({"quantization": {"hadamard_rotation": True}}))
    for folder in (tiny.edited(rotated, tmp_path / "signless", lose_signs), undeclared, legacy):
        assert "cannot be applied" in cli("generate", folder, "--prompt", "a", code=2).stderr


@given(st.integers(0, 2**32))
def test_trits_are_base_three_digits(seed):
    codes = torch.randint(3, (2, 256), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    packed = pack_trits(codes)
    assert [packed[1, 26 + j // 5].item() // 3 ** (j % 5) % 3 for j in range(128)] == codes[1, 128:].tolist()
    assert unpack_trits(packed, "").equal(codes) and packed[:, 25::26].max() < 27


def test_the_samples_decode(samples):
    affine, rotated = (load_file(samples / f"jang/{name}.safetensors") for name in ("affine", "ternary_hadamard"))
    for case in (name.removesuffix(".decoded") for name in affine if name.endswith(".decoded")):
        codes = unpack_bits(affine[f"{case}.weight"], int(case[1]))
        ours = QuantizedTensor(codes, affine[f"{case}.scales"].float(), affine[f"{case}.biases"].float()).decode()
        assert ours.to(affine[f"{case}.decoded"].dtype).equal(affine[f"{case}.decoded"])
    scales, codes = rotated["scales"].float(), unpack_trits(rotated["weight"], "")
    plain = Basis(rotated["signs"], hadamard(512)).backward(QuantizedTensor(codes, scales, -scales).decode())
    torch.testing.assert_close(plain, rotated["unrotated"], atol=1e-6, rtol=0)
    assert pack_trits(codes).equal(rotated["weight"])


@pytest.mark.parametrize(("family", "cause"), [("lfm2_moe", "wrong rule"), ("glm_shared", "share an indexer")])
def test_a_model_that_vmlx_would_get_wrong_is_refused(source_of, family, cause):
    with pytest.raises(bitwright.BitwrightError, match=f"{cause}.*--to mlx"):
        bitwright.plan(source_of(family), to="jang", bits=4, effort="quick")


@pytest.mark.families
def test_only_a_bundle_with_experts_needs_the_older_mlx_lm(bundle_of):
    dense, sparse = (bitwright.load_manifest(bundle_of(case)).requirements["vMLX"] for case in ("llama", "qwen3_moe"))
    assert "1.6.81" in dense and "mlx-lm" not in dense and "mlx-lm<0.32" in sparse


@pytest.mark.families
@pytest.mark.parametrize("case", LARGE_ACTIVATIONS)
def test_activations_beyond_float16_are_held(bundle_of, vmlx, case):
    ours, theirs = logits(bundle_of(case)), vmlx.logits(bundle_of(case))
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.05
    assert bitwright.inspect(bundle_of(case)).consistent and bitwright.audit(bundle_of(case)).passed


@pytest.mark.families
def test_a_float16_model_keeps_the_contract_that_lets_vmlx_compute_in_float16(bundle_of):
    assert tiny.config(bundle_of("rotated"))["hadamard"] == described(bundle_of("rotated"))["hadamard"]

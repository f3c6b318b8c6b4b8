"""JANG bundles in the real vMLX."""

import json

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
CASES = [*TEXT, "qwen3_5", "qwen3_5_moe", "rotated", "already_ternary", "pack", "pack_with_signs"]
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


def write_large_activations(root):
    for case, (family, dtype, sizes, options) in LARGE_ACTIVATIONS.items():
        made = tiny.make(root / f"{case}.made", family, dtype, tie_word_embeddings=False, **sizes)
        source = tiny.edited(made, root / f"{case}.source", amplify)
        output = root / (f"{case}.mlx" if "to" in options else case)
        bitwright.quantize(source, output, bits=8, effort="quick", **{"to": "jang"} | options)
        if "to" in options:
            bitwright.convert(output, root / case, to="jang")


def described(folder):
    return json.loads((folder / "jang_config.json").read_text())


@pytest.fixture(scope="module")
def bundles(source_of, tmp_path_factory):
    root, wide, quick = tmp_path_factory.mktemp("jang"), source_of("wide_vl"), {"to": "jang", "effort": "quick"}
    for family in CASES[:-4]:
        bitwright.quantize(source_of(family), root / family, bits=5, pins=MIXED, **quick)
    pins = ["*up_proj=ternary", "*gate_proj=1/128"]
    bitwright.quantize(wide, root / "rotated", to="jang", bits=4, pins=pins, hadamard=512, tokens=1024)
    bitwright.quantize(ternary.float_model(wide, root / "float"), root / "already_ternary", bits=4, **quick)
    for name in CASES[-2:]:
        torch.save(ternary.prism_pack(wide, root / f"{name}.mlx", name == "pack"), root / f"{name}.pt")
        cli("convert", root / f"{name}.mlx", "--to", "jang", "-o", root / name, "--set", "vision_tower.*=6/128")
    write_large_activations(root)
    for name in (*CASES, *LARGE_ACTIVATIONS):
        if "vision_config" in tiny.config(root / name):
            tiny.save_qwen_processor(root / name)
    loaders.run_apart(loaders.vmlx, [root / name for name in (*CASES, *LARGE_ACTIVATIONS)])
    return root


@pytest.mark.parametrize("case", CASES)
def test_vmlx_matches_our_reader(bundles, case):
    ours, theirs = logits(bundles / case), loaders.result_of(bundles / case)
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.02
    assert bitwright.inspect(bundles / case).consistent and bitwright.audit(bundles / case).passed


def test_the_bundle_declares_what_it_needs(bundles):
    runtime = described(bundles / "rotated")["runtime"]
    assert all(value for key, value in runtime.items() if key.startswith("requires"))
    assert not any(
        value for key, value in described(bundles / "llama")["runtime"].items() if key.startswith("requires")
    )
    assert described(bundles / "rotated")["capabilities"]["cache_type"] == "hybrid"
    assert described(bundles / "llama")["chat"]["stop_token_ids"] == [1]
    assert "tool_parser" not in described(bundles / "llama")["capabilities"]


def test_ternary_weights_are_found_and_repacked_while_the_tower_takes_six_bits(bundles):
    manifest, name = (
        bitwright.load_manifest(bundles / "already_ternary"),
        "model.language_model.layers.1.mlp.up_proj.weight",
    )
    assert decoded(bundles / "already_ternary", name).equal(decoded(bundles / "float", name))
    assert [tensor.action for tensor in manifest.tensors if tensor.name == name] == ["repacked"]
    assert {part.scheme[0] for part in parts(manifest) if "visual" in part.planned} == {"6", "f"}


@pytest.mark.parametrize("case", CASES[-2:])
def test_a_prism_pack_is_repacked_without_loss(bundles, case):
    for name, plain in torch.load(bundles / f"{case}.pt").items():
        ours = name.replace("language_model.model", "model.language_model").removeprefix("language_model.")
        torch.testing.assert_close(decoded(bundles / case, ours), plain, atol=1e-6, rtol=0)
        assert tiny.tensors(bundles / case)[name].dtype == torch.uint8
    assert described(bundles / case)["quantization"]["bit_widths_used"] == [2, 6]
    assert bitwright.load_manifest(bundles / case).comparison.artifacts[0].kl < 1e-5


def test_ternary_goes_to_mlx_and_back(bundles, tmp_path):
    bitwright.convert(bundles / "already_ternary", tmp_path / "mlx", to="mlx")
    bitwright.convert(tmp_path / "mlx", tmp_path / "jang", to="jang")
    first, second = tiny.tensors(bundles / "already_ternary"), tiny.tensors(tmp_path / "jang")
    assert first.keys() == second.keys() and all(
        first[name].equal(second[name]) for name in first if "norm" not in name
    )
    assert tiny.distance(loaders.vlm_logits(tmp_path / "mlx"), logits(bundles / "already_ternary")) < 0.02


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


def test_a_rotation_is_applied_or_refused_but_never_ignored(bundles, tmp_path, out):
    def lose_signs(stored):
        del stored["language_model.lm_head.signs"]

    rotated = bundles / "rotated"
    assert "silently ignore" in cli("convert", rotated, "--to", "mlx", "-o", out, code=2).stderr
    undeclared = tiny.edited(rotated, tmp_path / "undeclared", hadamard=None)
    (undeclared / "jang_config.json").unlink()
    legacy = tiny.edited(bundles / "llama", tmp_path / "legacy")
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


def test_only_a_bundle_with_experts_needs_the_older_mlx_lm(bundles):
    dense, sparse = (bitwright.load_manifest(bundles / case).requirements["vMLX"] for case in ("llama", "qwen3_moe"))
    assert "1.6.81" in dense and "mlx-lm" not in dense and "mlx-lm<0.32" in sparse


@pytest.mark.parametrize("case", LARGE_ACTIVATIONS)
def test_activations_beyond_float16_are_held(bundles, case):
    ours, theirs = logits(bundles / case), loaders.result_of(bundles / case)
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.05
    assert bitwright.inspect(bundles / case).consistent and bitwright.audit(bundles / case).passed


def test_a_float16_model_keeps_the_contract_that_lets_vmlx_compute_in_float16(bundles):
    assert tiny.config(bundles / "rotated")["hadamard"] == described(bundles / "rotated")["hadamard"]

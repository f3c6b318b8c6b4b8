"""GGUF files under llama.cpp's online Hadamard transform."""

import gguf
import pytest
import tiny
import torch
from gguf_inputs import add_drafter, finish
from running import Listener, logits

import bitwright
from bitwright.formats.gguf.container import open_either, read_gguf
from bitwright.formats.gguf.hadamard_keys import PREFIX, read_keys
from bitwright.formats.gguf.read import decode
from bitwright.solver.basis import hadamard, hadamard_basis, random_signs
from bitwright.store.files import LocalStore

pytestmark = pytest.mark.job_steps("runtime")

QUICK = {"to": "gguf", "bits": 8, "effort": "quick"}
WIDE = {"hidden_size": 256, "intermediate_size": 384}
#: Its linear attention has two value heads for each key head, which the converter reorders.
QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHORT = {"windows": 2, "length": 48}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("wide") / "source", tie_word_embeddings=True, **WIDE)


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    return bitwright.quantize(source, tmp_path_factory.mktemp("rotated") / "out", hadamard=128, **QUICK)


def rewritten(model, path, keys=(), tensors=()):
    """Write a model again in float32 and without its guard, as another tool might. A key of None is left out."""
    writer = gguf.GGUFWriter(path, model.architecture)
    changes = {PREFIX + key: value for key, value in dict(keys).items()}
    for key, (kind, value, item_kind) in model.fields.items():
        if key not in changes and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType(kind), item_kind and gguf.GGUFValueType(item_kind))
    for key, value in changes.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in model.tensors.items():
        if tensor.kind != "F8_E4M3":
            values = dict(tensors).get(name, decode(model, name))
            writer.add_tensor(name, values.view(tensor.shape).numpy())
    finish(writer)
    return path


@pytest.mark.parametrize("block", [64, 256, 1024])
def test_the_fast_basis_is_sylvesters_matrix_after_the_signs(block):
    W, signs = torch.randn(2, 3, 2048), random_signs(2048)
    basis = hadamard_basis(signs, block)
    assert basis.block == block
    assert tiny.distance(basis.forward(W), ((W * signs).view(-1, block) @ hadamard(block)).view_as(W)) < 1e-5
    assert tiny.distance(basis.backward(basis.forward(W)), W) < 1e-5


def test_the_file_holds_what_its_keys_say(source, made):
    model = open_either(made.output)
    keys = read_keys(model)
    assert (keys.version, keys.tied_output, keys.inverse_weight_names) == (2, True, ["token_embd.weight"])
    assert set(keys.names) == {name for name, tensor in model.tensors.items() if tensor.kind == "Q8_0"}
    W = tiny.tensors(source)["model.layers.1.mlp.down_proj.weight"]
    expected = ((W * torch.tensor(keys.signs(384))).view(-1, 128) @ hadamard(128)).view_as(W)
    assert tiny.distance(decode(model, "blk.1.ffn_down.weight"), expected) < 0.01
    assert made.plan.bytes == made.manifest.bytes == model.nbytes
    assert made.comparison.artifacts[0].kl < 0.005
    assert "for its Hadamard transform" in (made.output / "README.md").read_text()


def test_every_command_undoes_the_transform(source, made, tmp_path):
    assert bitwright.compare(source, made.output, **SHORT).artifacts[0].kl < 0.002
    bitwright.convert(made.output, tmp_path / "float", to="float")
    assert tiny.distance(logits(tmp_path / "float"), logits(source)) < 0.03
    answers = (bitwright.generate(model, "ka", max_tokens=4).tokens for model in (made.output, tmp_path / "float"))
    assert next(answers) == next(answers)


def test_a_stored_plan_gives_the_same_file(source, made, tmp_path):
    plan = bitwright.plan(source, hadamard=128, **QUICK)
    bitwright.quantize(source, tmp_path / "out", plan=plan)
    ours, again = open_either(made.output), open_either(tmp_path / "out")
    assert all(decode(again, name).equal(decode(ours, name)) for name in read_keys(ours).names)


def test_float_tensors_and_those_of_another_width_are_not_rotated(source, out):
    heard = Listener()
    result = bitwright.quantize(source, out, hadamard=256, pins=["*embed*=float"], reporter=heard, **QUICK)
    keys = read_keys(open_either(out))
    assert keys.version == 1 and "blk.0.ffn_up.weight" in keys.names
    assert not {"token_embd.weight", "blk.0.ffn_down.weight"} & set(keys.names)
    assert "would rotate them too" in " ".join(heard.notices) and result.comparison.artifacts[0].kl < 0.005


def test_it_loses_less_where_a_few_columns_are_large(source, tmp_path, calibrated):
    def stretch(tensors):
        for name, W in tensors.items():
            if name.endswith("proj.weight"):
                W[:, ::32] *= 8
                W /= 2

    uneven = tiny.edited(source, tmp_path / "uneven", stretch)
    settings = {"to": "gguf", "bits": 4, "work_dir": tmp_path / "work", **calibrated}
    plain, rotated = (
        bitwright.quantize(uneven, tmp_path / str(block), hadamard=block, **settings) for block in (None, 64)
    )
    assert rotated.plan.predicted_loss < 0.7 * plain.plan.predicted_loss
    assert rotated.comparison.artifacts[0].kl < 0.7 * plain.comparison.artifacts[0].kl


@pytest.mark.parametrize(
    ("family", "block", "said"),
    [("llama", 96, "takes a block size"), ("llama", 8192, "Use --hadamard 64"), ("granitemoe", 64, "only to llama")],
)
def test_what_llama_cpp_would_refuse_is_refused_at_once(source_of, family, block, said):
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.plan(source_of(family), hadamard=block, **QUICK)


def test_another_tools_file_without_signs_is_read_and_warned_of(source, made, tmp_path):
    model = open_either(made.output)
    keys = read_keys(model)
    unsigned = {}
    for name in keys.names:
        signs = torch.tensor(keys.signs(model.tensors[name].shape[-1])).float()
        unsigned[name] = hadamard_basis(signs.abs(), 128).forward(
            hadamard_basis(signs, 128).backward(decode(model, name))
        )
    identity = {"sign_mode": "identity", "sign_widths": None, "sign_values": None}
    file = rewritten(model, tmp_path / "theirs.gguf", identity, unsigned)
    assert bitwright.compare(source, file, **SHORT).artifacts[0].kl < 0.002
    for audited, severity in ((file, "warning"), (made.output, "info")):
        found = {finding.code: finding.severity for finding in bitwright.audit(audited).findings}
        assert found["rotation-needs-loader"] == severity and "error" not in found.values()
    with pytest.raises(bitwright.BitwrightError, match="has a Hadamard transform"):
        bitwright.plan(source, metadata_from=file, **QUICK)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"version": 3}, "not valid at version"),
        ({"version": 1, "tied_output": None}, "needs both"),
        ({"block_size": 96}, "power of two"),
        ({"block_size": 512}, "does not divide"),
        ({"sign_values": [1, -1]}, "more or fewer signs"),
        ({"sign_widths": [128], "sign_values": [1] * 128}, "no signs for"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, "does not have"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "cannot transform"),
    ],
)
def test_keys_that_do_not_fit_are_refused_and_found(source, made, tmp_path, keys, said):
    file = rewritten(open_either(made.output), tmp_path / "damaged.gguf", keys)
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.compare(source, file, **SHORT)
    assert [said in f.message for f in bitwright.audit(file).findings if f.code == "rotation-ignored"] == [True]


def grouped(source, model, path):
    """Write a Qwen 3.5 whose `ssm_out` was rotated in the source's order of heads, as PrismML's are."""
    keys = read_keys(model)
    W = tiny.tensors(source)["model.layers.0.linear_attn.out_proj.weight"]
    rotated = hadamard_basis(torch.tensor(keys.signs(W.shape[1])).float(), keys.block_size).forward(W)
    assert [name for name in keys.names if "ssm_out" in name] == ["blk.0.ssm_out.weight"]
    assert tiny.distance(decode(model, "blk.0.ssm_out.weight"), rotated) > 0.5
    return rewritten(model, path, {"gdn_v_grouped": True}, {"blk.0.ssm_out.weight": rotated})


@pytest.mark.families
def test_reordered_columns_are_read_in_either_order(converter, tmp_path, out):
    source = tiny.make(tmp_path / "source", "qwen3_5_text", **QWEN)
    bitwright.quantize(source, out, hadamard=64, **QUICK)
    files = out, grouped(source, open_either(out), tmp_path / "grouped.gguf")
    assert all(score.kl < 0.005 for score in bitwright.compare(source, files, **SHORT).artifacts)


@pytest.mark.families
def test_a_drafter_and_the_tables_that_it_shares_are_not_rotated(converter, source_of, tmp_path, out):
    source = tiny.edited(source_of("qwen3_5_text"), tmp_path / "source", add_drafter, mtp_num_hidden_layers=1)
    bitwright.quantize(source, out, hadamard=64, **QUICK)
    assert read_keys(read_gguf(LocalStore(out), "mtp-model.gguf")) is None
    assert all(name.startswith(("blk.0.", "blk.1.")) for name in read_keys(open_either(out)).names)


@pytest.mark.system
def test_the_oldest_tested_build_refuses_the_file_and_would_misread_it_without_the_guard(
    source, made, tmp_path, llama_cpp_on_path
):
    with pytest.raises(bitwright.BitwrightError, match="not scored in its runtime"):
        bitwright.compare(source, made.output, runtime=True, **SHORT)
    unguarded = rewritten(open_either(made.output), tmp_path / "unguarded.gguf")
    (score,) = bitwright.compare(source, unguarded, runtime=True, **SHORT).artifacts
    assert score.kl > 100 * score.kl_decoded


@pytest.mark.system
def test_an_old_build_on_the_path_does_not_fail_the_job(source, out, llama_cpp_on_path):
    result = bitwright.quantize(source, out, hadamard=128, reporter=(heard := Listener()), **QUICK)
    assert result.passed and "too old for these files" in " ".join(heard.notices)


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", WIDE | {"tie_word_embeddings": True}),
        ("qwen3", WIDE | {"tie_word_embeddings": False}),
        ("qwen3_moe", {"norm_topk_prob": True, "moe_intermediate_size": 128}),
        ("qwen3_5_text", QWEN),
    ],
)
def test_the_pinned_build_runs_it_as_it_is_decoded(converter, native_llama_cpp, family, settings, tmp_path, out):
    source = tiny.make(tmp_path / "source", family, **settings)
    (score,) = bitwright.quantize(source, out, hadamard=64, **QUICK).comparison.artifacts
    assert score.runtime == "llama.cpp" and score.kl < 0.01
    if family == "qwen3_5_text":
        file = grouped(source, open_either(out), tmp_path / "grouped.gguf")
        assert bitwright.compare(source, file, runtime=True, **SHORT).artifacts[0].kl < 0.01

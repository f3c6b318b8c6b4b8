"""GGUF files whose layout comes from llama.cpp's converter, held to that converter run on real weights."""

import json
import shutil
from unittest import mock

import gguf
import numpy as np
import pytest
import tiny
import torch
from gguf_inputs import add_drafter, finish
from running import Listener, logits, open_source
from safetensors.torch import save_file
from transformers import AutoTokenizer

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.convert import trace as tracing
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES
from bitwright.formats.gguf.convert.layout import Stored
from bitwright.formats.gguf.convert.lazy import Leaf, Symbolic, evaluate, undo
from bitwright.formats.gguf.convert.run import ConverterRequest, imported
from bitwright.formats.gguf.convert.trace import Tracer
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.read import decode
from bitwright.formats.gguf.towers import trace_towers
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.trial import check_runtime

#: Split rows, transposed halves, reordered columns, interleaved experts and merged ones.
FAMILIES = ["phi3", "deepseek_v3", "qwen3_5_text", "gpt_oss", "gemma4_moe"]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 37.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32


def theirs(converter, source, file, *, towers=False, merges=False, mtp=False):
    """As its command line would write it in float32, but for the tokenizer, which it does not know."""
    with imported(converter) as (package, conversion):
        conversion.base.ModelBase.load_hparams_guess = lambda _: None
        conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        kind = conversion.get_model_class(tiny.config(source)["architectures"][0], mmproj=towers)
        kind.no_mtp, kind.set_vocab = not mtp, conversion.base.TextModel._set_vocab_gpt2
        kind._SHARED_INPUT_MERGES = getattr(kind, "_SHARED_INPUT_MERGES", ()) if merges else ()
        kind(source, package.LlamaFileType.ALL_F32, file).write()
    return open_either(file)


def assert_same_tensors(ours, expected, tolerance=0.0):
    """Gemma's converter cuts off the rows that no token has, which a plan made from the headers cannot know."""
    assert ours.tensors.keys() == expected.tensors.keys()
    for name, tensor in ours.tensors.items():
        padded = ours.architecture.startswith("gemma") and name == "token_embd.weight"
        assert tensor.shape[padded:] == expected.tensors[name].shape[padded:], name
        values = decode(expected, name)
        assert tiny.distance(decode(ours, name)[: len(values)], values) <= tolerance, name


def settings_of(model):
    return {key: field.value for key, field in model.fields.items() if key.startswith((model.architecture, "clip."))}


def written(source, out, **options):
    with mock.patch("bitwright.pipeline.output._imitate_llama_cpp"):  # The limit below is on the weights' loss.
        result = bitwright.quantize(source, out, **{"to": "gguf", "bits": 8, "effort": "quick"} | options)
    model = open_either(out)
    assert result.plan.bytes == result.manifest.bytes == model.nbytes and result.comparison.artifacts[0].kl < 0.02
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_land_where_the_converter_puts_them(converter, source_of, family, text, tmp_path, out):
    source = source_of(family)
    calibrated = {"effort": "standard", "calibration": text, "tokens": 256} if family == "qwen3_5_text" else {}
    ours, expected = written(source, out, **calibrated), theirs(converter, source, tmp_path / "theirs.gguf")
    assert_same_tensors(ours, expected, 0.02)
    # The converter looks for the router's sigmoid in the config, where Transformers does not save it.
    implied = {"deepseek2.expert_gating_func": 2} if family == "deepseek_v3" else {}
    assert settings_of(ours) == settings_of(expected) | implied
    kept = [n for n, t in ours.tensors.items() if t.kind != "Q8_0" and n.endswith(("exps.weight", "ssm_out.weight"))]
    assert not kept and bitwright.compare(source, tmp_path / "theirs.gguf", windows=1).artifacts[0].kl < 1e-6


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_our_own_metadata_is_the_converters(converter, family, tmp_path):
    extra = {"qwen3_moe": {"norm_topk_prob": True}, "olmoe": {"num_key_value_heads": 4}}
    extra["llama"] = {"rope_parameters": LLAMA3}
    source = open_source(tiny.make(tmp_path / "source", family, **extra.get(family, {})))
    built_in, trace = Gguf(source.inventory, Options()), Tracer(source.inventory, converter).trace(ConverterRequest())
    built_in.description.add_settings(writer := gguf.GGUFWriter(None, built_in.layout.architecture))
    ours = {
        key: field.value for key, field in writer.kv_data[0].items() if key.startswith(built_in.layout.architecture)
    }
    expected = {key: field.value for key, field in trace.fields.items() if key.startswith(trace.layout.architecture)}
    assert ours.items() >= expected.items() and len(expected) > 6
    assert built_in.layout.tensors.keys() == trace.layout.tensors.keys()
    for name, stored in built_in.layout.tensors.items():
        one, other = (
            evaluate(node, lambda name: source.weights.load(source.inventory.weights[name]))
            for node in (stored.node, trace.layout.tensors[name].node)
        )
        assert torch.allclose(one, other), name


def test_the_seven_need_no_converter(no_converter, moe, out):
    written(moe, out)
    assert bitwright.generate(out, "ka", max_tokens=2).tokens


def test_llama_cpp_follows_a_twin(converter, llama_cpp_on_path, source_of):
    assert check_runtime(Gguf(open_source(source_of("nemotron_h")).inventory, Options())) == []


def test_a_family_that_the_converter_lacks_is_refused(converter, source_of, out):
    with pytest.raises(bitwright.BitwrightError, match=r"does not know OPTForCausalLM.*--llama-cpp"):
        written(source_of("opt"), out)


def test_other_spellings_of_a_checkpoint_give_the_same_file(converter, source_of, tmp_path):
    """A loaded model has fused experts, which this family's converter does not take."""
    source = source_of("mixtral")
    expected = written(source, tmp_path / "saved")
    model = tiny.whole(source)
    model.config.architectures = None
    assert_same_tensors(written(model, tmp_path / "loaded"), expected)
    shutil.copytree(source, tmp_path / "fused")
    save_file(model.state_dict(), tmp_path / "fused/model.safetensors")
    assert_same_tensors(written(tmp_path / "fused", tmp_path / "from-fused"), expected)


@pytest.mark.system
def test_a_huge_model_is_planned_from_its_headers(converter, glm, monkeypatch):
    monkeypatch.setattr(Weights, "load", None)
    target = Gguf(open_source(glm).inventory, Options())
    stacks = [weight for weight in target.inventory.weights.values() if weight.stacked]
    assert target.inventory.parameters > 7e11 and all(target.schemes(weight) for weight in stacks)


def test_prediction_blocks_are_kept_unless_dropped(converter, source_of, tmp_path):
    source = tiny.edited(source_of("qwen3_5_moe_text"), tmp_path / "source", add_drafter, mtp_num_hidden_layers=1)
    result = bitwright.quantize(source, tmp_path / "kept", to="gguf", bits=8, effort="quick")
    model, kept = open_either(tmp_path / "kept"), open_either(tmp_path / "kept/mtp-model.gguf")
    dropped = written(source, tmp_path / "dropped", drop_mtp=True)
    assert_same_tensors(model, dropped)
    assert settings_of(model) == settings_of(dropped) and result.model_files == ["model.gguf"]
    whole = theirs(converter, source, tmp_path / "theirs.gguf", mtp=True)
    assert kept.tensors.keys() == {name for name in whole.tensors if not name.startswith(("blk.0", "blk.1"))}
    assert all(tiny.distance(decode(kept, name), decode(whole, name)) < 0.02 for name in kept.tensors)
    assert settings_of(kept) == settings_of(whole)
    assert dropped.get(".block_count") == 2 and not any(name.startswith("blk.2") for name in dropped.tensors)
    assert bitwright.generate(tmp_path / "kept", "ka", max_tokens=2).tokens
    small = bitwright.plan(source, to="gguf", bits=4, effort="quick")
    schemes = {t.name.split(".")[-2]: t.scheme for t in small.tensors if t.role is Role.MTP}
    assert [schemes[part] for part in ("fc", "q_proj", "up_proj", "gate")] == ["Q8_0", "Q8_0", "IQ4_NL", "float"]
    assert kept.tensors["blk.2.ffn_up_exps.weight"].kind == "Q8_0"
    bitwright.quantize(source, tmp_path / "spared", to="gguf", bits=8, effort="quick", pins=["mtp.*=float"])
    spared = open_either(tmp_path / "spared/mtp-model.gguf")
    assert spared.tensors["blk.2.ffn_up_exps.weight"].kind != "Q8_0"


def test_towers_get_a_file_of_their_own(converter, source_of, tmp_path, out):
    source, listener = tiny.edited(source_of("idefics3"), tmp_path / "source"), Listener()
    written(source, tmp_path / "text", reporter=listener)
    assert any("without an mmproj" in notice for notice in listener.notices)
    (source / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    written(source, out)
    ours, expected = open_either(out / "mmproj.gguf"), theirs(converter, source, tmp_path / "theirs.gguf", towers=True)
    assert_same_tensors(ours, expected)
    assert settings_of(ours) == settings_of(expected) and 8.5 <= bitwright.load_manifest(out).bpw < 9


@pytest.mark.parametrize("prefix", ["", "model."])
def test_towers_are_found_under_any_names_that_transformers_loads(converter, source_of, tmp_path, prefix):
    """The converter knows Gemma's tower only with `vision_model` in its names, and with no prefix."""

    def rename(tensors):
        for name in [name for name in tensors if name.startswith(("vision_tower", "multi_modal"))]:
            tensors[prefix + name.replace("vision_model.", "")] = tensors.pop(name)

    folder = tiny.edited(source_of("gemma3"), tmp_path / "source", rename)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    source = open_source(folder)
    layout = trace_towers(Tracer(source.inventory, converter, source.weights, source.checkpoint)).layout
    assert all(layout.holds(name) for name, weight in source.inventory.weights.items() if weight.role is Role.VISION)


def test_pixtrals_projector_has_the_row_that_breaks_a_pictures_lines(converter, monkeypatch, tmp_path):
    tower = {"model_type": "pixtral", "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 64}
    tower |= {"num_attention_heads": 2, "hidden_act": "silu"}
    monkeypatch.setitem(tiny.TOWERS, "mistral3", ("mistral", tower, {"image_token_index": tiny.IMAGE}))
    folder = tiny.make(tmp_path / "source", "mistral3")
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {9: {"content": "[IMG_BREAK]"}}}))
    source = open_source(folder)
    layout = trace_towers(Tracer(source.inventory, converter, source.weights, source.checkpoint)).layout
    table = source.weights.load(source.inventory.weights[source.inventory.graph.embedding])
    assert evaluate(layout.tensors["v.token_embd.img_break"].node, lambda _: table).equal(table[9])


def test_towers_are_not_lost_for_want_of_a_network(converter, source_of, monkeypatch, tmp_path, out):
    donor = written(source_of("idefics3"), tmp_path / "float", bits="float")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "no-cache"))
    with pytest.raises(bitwright.BitwrightError, match=r"towers need llama\.cpp's converter.*--llama-cpp"):
        written(source_of("idefics3"), out, metadata_from=donor.store.locate("model.gguf"))


def test_a_tensor_that_the_converter_would_drop_is_refused(converter, source_of, monkeypatch):
    convert = tracing.convert

    def forgetful(*arguments):
        conversion = convert(*arguments)
        del conversion.tensors["blk.0.ffn_norm.weight"]
        return conversion

    monkeypatch.setattr(tracing, "convert", forgetful)
    with pytest.raises(bitwright.BitwrightError, match="leaves out 1 of the tensors that it uses"):
        Gguf(open_source(source_of("phi3")).inventory, Options())


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_a_float_file_gives_its_layout(converter, source_of, family, tmp_path, out):
    """Qwen's has merged matrices and reordered heads. Gemma's lacks the rows that no token has."""
    donor = theirs(converter, source_of(family), tmp_path / "float.gguf", merges=True)
    ours = written(source_of(family), out, metadata_from=tmp_path / "float.gguf")
    assert_same_tensors(ours, donor, 0.01)
    special = "token_embd.weight" if "gemma" in family else "blk.0.attn_qkv_gate.weight"
    assert ours.tensors[special].kind == "Q8_0" and ours.tensors[special].shape[0] != tiny.VOCABULARY


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_another_tools_file_is_read_on_its_own(converter, source_of, family, tmp_path, out):
    source = tiny.make(tmp_path / "source", rope_parameters=LLAMA3) if family == "llama" else source_of(family)
    (tmp_path / "alone").mkdir()
    theirs(converter, source, file := tmp_path / "alone/theirs.gguf", merges=True)
    bitwright.convert(file, out, to="float")
    assert tiny.distance(tiny.whole(out)(tiny.IDS).logits, logits(source)) < 1e-4
    sample = f"<|start|>{tiny.words(30)}"
    assert (
        AutoTokenizer.from_pretrained(out)(sample).input_ids == AutoTokenizer.from_pretrained(source)(sample).input_ids
    )
    assert bitwright.generate(file, "ka", max_tokens=4) == bitwright.generate(source, "ka", max_tokens=4)


def test_settings_that_do_not_give_the_file_are_refused(converter, source_of, tmp_path):
    source = source_of("nemotron_h")
    theirs(converter, source, file := tmp_path / "theirs.gguf")
    with pytest.raises(bitwright.BitwrightError, match=r"Put the config\.json"):
        bitwright.generate(file, "ka")
    (tmp_path / "config.json").write_text(json.dumps(tiny.config(source) | {"num_experts_per_tok": 3}))
    with pytest.raises(bitwright.BitwrightError, match="expert_used_count is 2, and the settings give 3"):
        bitwright.generate(file, "ka")
    shutil.copy(source / "config.json", tmp_path)
    assert bitwright.generate(file, "ka", max_tokens=3) == bitwright.generate(source, "ka", max_tokens=3)


def test_the_newest_types_decode(tmp_path):
    scale, writer = np.float16(0.5).tobytes(), gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    blocks = {"one": (41, 128, scale + bytes([0b110] * 16)), "two": (42, 64, scale + bytes([0b11100100] * 16))}
    for name, (kind, count, data) in (blocks | {"eight": (43, 2, bytes([0x38, 0xC0]))}).items():
        writer.add_tensor(name, np.frombuffer(data, np.int8), raw_shape=(1, count), raw_dtype=kind)
    finish(writer)
    found = [decode(open_either(tmp_path / "a.gguf"), name)[0, :4].tolist() for name in ("one", "two", "eight")]
    assert found == [[-0.5, 0.5, 0.5, -0.5], [-0.5, 0, 0.5, 1], [1, -2]]


def _written_in_place(W):
    W[2:4] *= 3
    return W


@pytest.mark.parametrize(
    ("change", "by_rows", "undone"),
    [
        (lambda W: W.view(2, 2, 2, 8).swapaxes(1, 2).reshape(8, 8), True, True),
        (lambda W: 0.5 * W.view(8, 2, 2, 2).transpose(1, 2).flatten(1), True, True),
        (lambda W: torch.cat([W[4:], W[:4], torch.zeros(3, 8)]), True, True),
        (lambda W: torch.stack(W.chunk(2)), True, True),
        (lambda W: W.T, False, True),
        (lambda W: -W.exp(), False, True),
        (lambda W: W.view(2, 4, 2, 4).transpose(1, 2).reshape(8, 8), False, True),
        (_written_in_place, False, False),
    ],
)
def test_an_expression_does_what_was_done(change, by_rows, undone):
    W, weight = torch.randn(8, 8), Weight("w", Role.MLP, 0, (8, 8), "F32", ("w",), quantizable=True)
    node, expected = change(Symbolic(Leaf((8, 8), "w"), torch.float32, None)).node, change(W.clone())
    assert evaluate(node, lambda _: W).equal(expected)
    assert torch.allclose(undo(node, expected, "w"), W, atol=1e-5) if undone else undo(node, expected, "w") is None
    parts = Stored.of("t", node, None, {"w": weight}).parts
    moved = [part.factor * part.take(W)[:, slice(None) if part.columns is None else part.columns] for part in parts]
    assert torch.cat(moved).equal(expected.reshape(-1, 8)) if by_rows else not parts


@pytest.mark.parametrize(
    ("family", "key", "expected"), [("deepseek_v3", ".expert_gating_func", 2), ("gpt_neox", ".rope.dimension_count", 8)]
)
def test_settings_that_transformers_only_implies_reach_the_file(converter, family, key, expected, tmp_path, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.SETTINGS, "gpt_neox", {"intermediate_size": 128, "num_attention_heads": 2})
        source = tiny.edited(tiny.make(tmp_path / "made", family), tmp_path / "source", scoring_func=None)
    assert written(source, out).get(key) == expected

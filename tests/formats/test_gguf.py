"""GGUF files in the `gguf` package and, where it is installed, in llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import torch
from gguf_inputs import finish, write_float
from running import cli, cli_json, open_source
from serving import serve
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import bitwright
from bitwright.codecs.scheme import CODEBOOKS
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.divergence import trace
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES
from bitwright.formats.read.model import open_model

MIXED = "Café naïve 中文 😀 def f(x):\n\treturn 12345 + 0.5  # it's   done"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 37.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXTRA = {
    "qwen3_moe": {"norm_topk_prob": True},
    "olmoe": {"num_key_value_heads": 4},
    "mistral": {"head_dim": 64},
    "qwen2": {"head_dim": 64},
}
EXTRA["llama"] = {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}


@pytest.fixture(scope="module")
def llama_cpp():
    def find(name):
        return shutil.which(name, path=f"{Path(sys.prefix, 'llama/bin')}{os.pathsep}{os.environ['PATH']}")

    if not find("llama-perplexity"):
        pytest.skip("llama.cpp is not installed")
    return lambda name, *arguments: (
        subprocess.run([find(name), *map(str, arguments)], capture_output=True, check=True).stdout
    )


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")

    def get(family):
        source, output = root / family, root / f"{family}-gguf"
        if not source.exists():
            tiny.make(source, family, hidden_size=256, **EXTRA.get(family, {}))
            bitwright.quantize(source, output, to="gguf", bpw=6, tokens=512)
        return source, output / "model.gguf"

    return get


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_predicts_as_our_reader_does(file_of, family, llama_cpp, text, tmp_path):
    source, file = file_of(family)
    manifest = bitwright.load_manifest(file.parent)
    assert manifest.bytes == sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
    assert 0.99 * 6 < manifest.bpw <= 6 and not bitwright.audit(file).findings
    assert_predicts_alike(llama_cpp, source, file, text, tmp_path)


@pytest.mark.parametrize("kind", [*CODEBOOKS, "TQ1_0", "TQ2_0", "Q1_0", "MXFP4", "NVFP4"])
def test_llama_cpp_runs_each_type_that_is_no_plain_grid(file_of, kind, llama_cpp, text, tmp_path, out):
    source = file_of("qwen3")[0]
    bitwright.quantize(source, out, to="gguf", bits=kind, effort="quick")
    assert open_either(out).tensors["blk.1.ffn_up.weight"].kind == kind
    assert_predicts_alike(llama_cpp, source, out / "model.gguf", text, tmp_path)


def assert_predicts_alike(llama_cpp, source, file, text, tmp_path):
    saved = tmp_path / "logits"
    options = "-c", 32, "-b", 32, "--chunks", 1, "-t", 1, "--kl-divergence-base", saved
    llama_cpp("llama-perplexity", "-m", file, "-f", text, *options)
    data = saved.read_bytes()
    ids = torch.tensor(np.frombuffer(data, "<i4", 32, 20)).long()[None]
    rows = np.frombuffer(data, "<u2", offset=20 + 4 * 32).reshape(15, -1)
    scale, lowest = np.hsplit(rows[:, :4].copy().view("<f4"), 2)
    theirs = torch.tensor(rows[:, 4:] * scale + lowest)
    model = Compared.of(open_model(file), "", open_source(source).weights).model
    features = trace(model, ids, lambda _: None)[0].features
    with model.loaded("head"), torch.no_grad():
        ours = model.head(features)[1][0, 16:31]
    ours, theirs = (x - x.mean(-1, keepdim=True) for x in (ours, theirs))
    assert ((ours - theirs).norm(dim=-1) / ours.norm(dim=-1)).median() < 0.05


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_llama_cpp_tokenizes_as_the_source_does(file_of, family, llama_cpp, tmp_path):
    source, file = file_of(family)
    (tmp_path / "mixed.txt").write_text(f"<|start|>{MIXED}<|end|>", encoding="utf-8")
    ids = json.loads(llama_cpp("llama-tokenize", "-m", file, "-f", tmp_path / "mixed.txt", "--ids", "--log-disable"))
    assert ids == AutoTokenizer.from_pretrained(source)(f"<|start|>{MIXED}<|end|>").input_ids
    fields = gguf.GGUFReader(file).fields
    assert [fields[f"tokenizer.{key}"].contents() for key in ("chat_template", "ggml.eos_token_id")] == [
        tiny.TEMPLATE,
        1,
    ]


def sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        [tiny.words(300).replace("\n", "")], trainers.BpeTrainer(vocab_size=60, show_progress=False)
    )
    learned = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges = [tuple(merge) for merge in learned["merges"]]
    return LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def split_by(pattern):
    trained = Tokenizer(models.BPE(ignore_merges=True))
    steps = pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    trained.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    trained.train_from_iterator([MIXED], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="</s>")


@pytest.mark.parametrize("kind", ["sentencepiece", "llama3"])
def test_other_kinds_of_vocabulary(dense, llama_cpp, tmp_path, out, kind):
    rule = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    rule += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    source, sample = tiny.edited(dense, tmp_path / "source"), f"{tiny.words(20)} {MIXED}"
    (sentencepiece() if kind == "sentencepiece" else split_by(rule)).save_pretrained(source)
    bitwright.quantize(source, out, to="gguf", bits=8, effort="quick")
    (tmp_path / "mixed.txt").write_text(sample, encoding="utf-8")
    ids = llama_cpp("llama-tokenize", "-m", out / "model.gguf", "-f", tmp_path / "mixed.txt", "--ids", "--log-disable")
    assert json.loads(ids) == AutoTokenizer.from_pretrained(source)(sample).input_ids


def test_an_unknown_splitting_rule_is_refused_early(dense, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source")
    split_by(r"\w+|.").save_pretrained(source)
    result = cli("quantize", source, "-o", out, "--to", "gguf", "--bits", 4, code=2)
    assert "--metadata-from" in result.stderr and "Measuring" not in result.stderr


def test_split_files_are_read_whole_and_by_range(file_of, llama_cpp, tmp_path):
    source, file = file_of("granitemoe")
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, file, tmp_path / "part")
    first, *_, last = sorted(tmp_path.iterdir())
    whole, split = bitwright.compare(source, [file, tmp_path], windows=2).artifacts
    assert whole.kl == split.kl > 0 and whole.bytes == split.bytes
    with serve(tmp_path) as server:
        assert bitwright.inspect(f"{server.url}/{first.name}").roles == bitwright.inspect(file).roles
        assert all("Range" in headers for _, headers in server.requests)
    last.unlink()
    assert [finding["code"] for finding in cli_json("audit", first, code=1)["findings"]] == ["shard-missing"]


@pytest.mark.families
def test_routers_are_float32_and_roles_are_known(file_of):
    roles = {role.role: set(role.schemes) for role in bitwright.inspect(file_of("granitemoe")[1]).roles}
    assert roles.keys() == {"embedding", "attention", "expert", "router", "norm"} and roles["router"] == {"F32"}
    assert roles["expert"] & {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"}  # down is 96 wide


def test_other_families_take_their_metadata_from_a_float_file(no_converter, source_of, tmp_path, out):
    source, arguments = source_of("gemma3_text"), ["-o", out, "--to", "gguf", "--bits", 8, "--effort", "quick"]
    assert "--metadata-from" in cli("quantize", source, *arguments, code=2).stderr
    wrong = write_float(source, tmp_path / "wrong.gguf", spoil=True)
    assert (
        "other values for model.layers.1.mlp.up"
        in cli("quantize", source, *arguments, "--metadata-from", wrong, code=2).stderr
    )
    result = cli_json("quantize", source, *arguments, "--metadata-from", write_float(source, tmp_path / "float.gguf"))
    ours, theirs = (
        {t.name: t for t in gguf.GGUFReader(f).tensors} for f in (out / "model.gguf", tmp_path / "float.gguf")
    )
    assert ours.keys() == theirs.keys() and ours["blk.0.ffn_up.weight"].tensor_type.name == "Q8_0"
    assert np.array_equal(ours["output_norm.weight"].data, theirs["output_norm.weight"].data)
    assert gguf.GGUFReader(out / "model.gguf").fields["tokenizer.ggml.scores"].contents() == [0.5, 1.5]
    assert result["comparison"]["artifacts"][0]["kl"] < 1e-3 and result["bytes"] == sum(
        t.n_bytes for t in ours.values()
    )


@pytest.mark.parametrize("preset", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q6_K"])
def test_like_gives_about_the_presets_size(file_of, llama_cpp, tmp_path, preset):
    source = file_of("qwen3")[0]
    bitwright.quantize(source, tmp_path / "float", to="gguf", bits="float", effort="quick")
    llama_cpp("llama-quantize", tmp_path / "float/model.gguf", tmp_path / "theirs.gguf", preset)
    plan = bitwright.plan(source, to="gguf", like=preset, effort="quick")
    assert plan.budget_bytes == pytest.approx(bitwright.inspect(tmp_path / "theirs.gguf").bytes, rel=0.03)
    assert bitwright.compare(source, tmp_path / "theirs.gguf", windows=1).artifacts[0].kl > 0


def test_damage_and_misuse(file_of, dense, tmp_path):
    source, file = file_of("llama")
    data = file.read_bytes()
    for content in (
        b"GGML" + data[4:],
        data[:8] + b"\xff" * 8 + data[16:],
        data[:24] + b"\xff" * 8 + data[32:],
        data[:200],
    ):
        (tmp_path / "a.gguf").write_bytes(content)
        assert "damaged GGUF header" in cli("inspect", tmp_path / "a.gguf", code=2).stderr
    (tmp_path / "a.gguf").write_bytes(data[:-100])
    assert "shard-truncated" in cli("audit", tmp_path / "a.gguf", code=1).stdout
    assert "cut short" in cli("compare", source, tmp_path / "a.gguf", code=2).stderr
    assert "does not hold" in cli("compare", dense, file, code=2).stderr
    assert "--to float" in cli("convert", file, "--to", "mlx", "-o", tmp_path / "mlx", code=2).stderr
    assert "Q4_K_M" in cli("plan", source, "--like", "Q9", code=2).stderr


def test_the_audit_finds_damaged_routing(tmp_path):
    writer, bias = gguf.GGUFWriter(tmp_path / "a.gguf", "glm4moe"), torch.linspace(34, 34.6, 32).bfloat16().float()
    writer.add_block_count(1)
    writer.add_expert_used_count(4)
    writer.add_tensor("blk.0.exp_probs_b.bias", bias.numpy())
    writer.add_tensor(
        "blk.0.ffn_gate_inp.weight", np.zeros((32, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0
    )
    finish(writer)
    result = bitwright.audit(tmp_path / "a.gguf")
    assert [f.code for f in result.findings if f.severity == "error"] == ["bias-already-bf16", "router-quantized"]
    assert result.checkpoint_audit.tensors[0].fp32_distinct == 3

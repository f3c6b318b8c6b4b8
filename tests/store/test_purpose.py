"""What a model is for is found from its files. One that is not taken, or whose files say too little, is named."""

import json
import shutil

import gguf
import peft
import pytest
import tiny
import torch
from running import cli
from serving import serve
from transformers import AutoModel

import bitwright
from bitwright.formats.read.model import open_source
from bitwright.store.readout import readout_of


def stages(*kinds):
    listed = enumerate(("Transformer", *kinds))
    return json.dumps([{"type": f"sentence_transformers.models.{kind}", "path": str(n or "")} for n, kind in listed])


POOLED = {"modules.json": stages("Pooling"), "1/config.json": '{"pooling_mode_lasttoken": true}'}
TIED = {"tie_word_embeddings": True}


def heads(*names):
    """An edit after which a checkpoint has these heads, and no other."""

    def change(tensors):
        head = tensors.pop("lm_head.weight")
        tensors.update({f"{name}.weight": head if name == "lm_head" else torch.ones(1, 64) for name in names})

    return change


def card(task):
    return {"README.md": f"---\npipeline_tag: {task}\n---\n# Tiny\n"}


#: What each is called, its settings, the edit of its tensors, and its other files.
OTHERS = {
    "similarity card": ("embedding model", {}, None, card("sentence-similarity")),
    "bidirectional": ("embedding model", {"use_bidirectional_attention": True}, None, {}),
    "backbone": ("without a language-model head", {"architectures": ["LlamaModel"]}, heads(), {}),
    "ranking card": ("a reranker", {}, None, card("text-ranking")),
    "ranking title": ("a reranker", {}, None, {"README.md": "# Qwen3-Reranker-0.6B\n"}),
    "cross-encoder": ("a reranker", {}, None, {"config_sentence_transformers.json": '{"model_type": "CrossEncoder"}'}),
    "pooling left behind": ("embedding model", {}, None, {"modules.json": stages("Pooling")}),
    "a backbone of its own": ("embedding model", {"auto_map": {"AutoModel": "code.Other"}}, None, POOLED),
    "sparse": ("embedding model", {}, None, {"modules.json": stages("SpladePooling")}),
    "a vector for each token": ("embedding model", {}, None, {"modules.json": stages("Dense"), "1/config.json": "{}"}),
    "a stage outside": ("embedding model", {}, None, {"modules.json": stages("Pooling").replace('"1"', '"../1"')}),
    "a pickled layer": (
        "embedding model",
        {},
        None,
        POOLED | {"modules.json": stages("Pooling", "Dense"), "2/config.json": "{}"},
    ),
    "tagger": ("token classifier", {"architectures": ["LlamaForTokenClassification"]}, heads("score"), {}),
    "reward class": ("reward model", {"architectures": ["Qwen2ForProcessRewardModel"]}, None, {}),
    "value head alone": ("reward model", {}, heads("v_head"), {}),
    "bert": ("BERT-like encoder", {"model_type": "xlm-roberta", "architectures": None}, None, {}),
    "unknown bert": ("BERT-like encoder", {"model_type": "custom_bert", "architectures": None}, None, {}),
    "bart": ("encoder-decoder", {"model_type": "bart", "architectures": None}, None, {}),
    "whisper": ("speech or audio", {"model_type": "whisper", "architectures": None}, None, {}),
    "clip": ("vision model", {"model_type": "clip", "architectures": None}, None, {}),
    "unet": ("diffusion model", {"_diffusers_version": "0.30"}, None, {}),
}
TAKEN = {
    "pooled": ("sentence-similarity", {}, None, POOLED),
    "classifier": ("text-classification", {"architectures": ["LlamaForSequenceClassification"]}, None, {}),
    "score head": ("text-classification", TIED, heads("score"), {}),
    "score head of a reranker": ("text-ranking", TIED | {"num_labels": 1}, heads("score"), card("text-ranking")),
}
GENERATORS = {
    "value head beside the head": ({}, heads("lm_head", "v_head.summary", "score"), {}),
    "value head beside a tied head": (TIED, heads("v_head.summary"), {}),
    "tied backbone": (TIED | {"architectures": ["LlamaModel"]}, heads(), {}),
    "stray files": ({}, None, {"modules.json": '["a", {"type": 1}]', "config_sentence_transformers.json": "{"}),
    "a card that mentions reranking": ({}, None, {"README.md": "# Chat, no reranker\n\n# Qwen3-Reranker\nis other."}),
    "a guard that answers in words": ({}, None, card("text-classification")),
    "a broken card": ({}, None, {"README.md": "---\n[: {\n---\n"}),
}


def folder_of(dense, folder, settings, change, files):
    tiny.edited(dense, folder, change, **settings)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("case", OTHERS)
def test_another_kind_of_model_is_named(dense, tmp_path, case):
    kind, *differences = OTHERS[case]
    with pytest.raises(bitwright.BitwrightError, match=f"source is [^:]*{kind}"):
        open_source(folder_of(dense, tmp_path / "source", *differences), None)


@pytest.mark.parametrize("case", TAKEN)
def test_a_model_with_a_readout_gets_its_task(dense, tmp_path, case):
    task, *differences = TAKEN[case]
    assert readout_of(open_source(folder_of(dense, tmp_path / "source", *differences), None).config).task == task


@pytest.mark.parametrize("case", GENERATORS)
def test_a_model_that_generates_is_taken(dense, tmp_path, case):
    artifact = open_source(folder_of(dense, tmp_path / "source", *GENERATORS[case]), None)
    assert "model.embed_tokens.weight" in artifact.entries


def test_commands_that_write_refuse_it_and_those_that_read_headers_do_not(dense, tmp_path, out):
    source = folder_of(dense, tmp_path / "source", {}, None, {"modules.json": stages("SpladePooling")})
    for command in (("quantize", "--bits", 4), ("plan", "--bpw", 5), ("convert", "--to", "float")):
        assert "embedding model" in " ".join(cli(*command, source, "-o", out, code=2).stderr.split())
    assert not out.exists()
    cli("audit", source)
    cli("inspect", source)
    with serve(source) as server, pytest.raises(bitwright.BitwrightError, match="embedding model"):
        open_source(server.url, None)


def test_a_model_without_usable_weights_is_still_named(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    with pytest.raises(bitwright.BitwrightError, match="diffusion model"):
        open_source(tmp_path, None)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(bitwright.BitwrightError, match="BERT-like encoder"):
        open_source(tmp_path, None)


def test_a_loaded_model_is_named(dense, tmp_path, out):
    pooled = shutil.copytree(dense, tmp_path / "pooled")
    (pooled / "modules.json").write_text(stages("SpladePooling"))
    features = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"])
    for model, kind in (
        (AutoModel.from_pretrained(dense), "without a language-model head"),
        (tiny.whole(pooled), "embedding model"),
        (peft.get_peft_model(tiny.whole(dense), features), "embedding model"),
    ):
        with pytest.raises(bitwright.BitwrightError, match=f"The loaded .*{kind}"):
            bitwright.quantize(model, out, bits=4)


def test_a_gguf_that_pools_is_named(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen3")
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(bitwright.BitwrightError, match="is a reranker"):
        open_source(tmp_path / "model.gguf", None)

"""A source's tokenizer, stop ids and template, wherever it keeps them."""

import hashlib
import json

import pytest
import vocabularies as v
from running import Listener, cli, open_source
from transformers import AutoTokenizer, Idefics3ImageProcessor

import bitwright
from bitwright.calibrate import images
from bitwright.text import template as turns


@pytest.fixture
def source(dense, tmp_path):
    return lambda *arguments, **settings: v.source(dense, tmp_path / "source", *arguments, **settings)


def test_the_class_that_is_named_does_not_change_the_calibration(dense, tmp_path):
    made, records = v.byte_level("smollm", crossing=True), []
    for name in ("GPT2Tokenizer", "PreTrainedTokenizerFast"):
        folder = v.source(dense, tmp_path / name, made, tokenizer_class=name)
        records.append(bitwright.plan(folder, bits=4, calibration=v.texts(300, 2), tokens=256).calibration)
    text = "".join(v.texts(300, 2))
    assert AutoTokenizer.from_pretrained(tmp_path / "GPT2Tokenizer")(text).input_ids != made.encode(text).ids
    assert records[0].sha256 == records[1].sha256


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("single", [None, "<|start|> $A"])
def test_saved_tokens_keep_the_name_that_releases_gave_them(source, name, single):
    folder = source(v.byte_level(single=single), tokenizer_class=name)
    released = AutoTokenizer.from_pretrained(folder)
    described = [sorted(released.get_vocab().items()), released.chat_template, [0] if single else []]
    assert open_source(folder).tokenizer.fingerprint == hashlib.sha256(json.dumps(described).encode()).hexdigest()


@pytest.mark.parametrize("to", ["mlx", "compressed-tensors"])
def test_stops_and_template_go_where_runtimes_look(source, out, to):
    files = {"chat_template.json": {"chat_template": v.TEMPLATE.replace("<|stop|>", "<|turn|>")}}
    files["generation_config.json"] = {"eos_token_id": 1, "top_k": 7, "do_sample": True}
    folder, heard = source(v.byte_level(), {"eos_token_id": [1, 3]}, files, chat_template=None), Listener()
    result = bitwright.quantize(folder, out, to=to, bits=8, effort="quick", reporter=heard)
    written = json.loads((out / "generation_config.json").read_text())
    assert written == files["generation_config.json"] | {"eos_token_id": [1, 3, 2]}
    assert any("[3, 2]" in notice for notice in heard.notices)
    assert AutoTokenizer.from_pretrained(out).chat_template == files["chat_template.json"]["chat_template"]
    assert {"generation_config.json", "chat_template.jinja"} <= set(result.manifest.side_files)


def test_a_class_that_splits_otherwise_is_replaced_in_the_output(source, out):
    made, text = v.byte_level("smollm", crossing=True), "".join(v.texts(300, 2))
    folder = source(made, tokenizer_class="GPT2Tokenizer")
    bitwright.quantize(folder, out, bits=8, effort="quick")
    before, after = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(out)
    assert after(text).input_ids == made.encode(text).ids != before(text).input_ids
    assert (after.eos_token_id, after.chat_template) == (before.eos_token_id, before.chat_template)
    assert after(text).keys() == before(text).keys()
    in_mlx = pytest.importorskip("mlx_lm.utils").load_tokenizer(out)
    assert in_mlx.encode(text) == made.encode(text).ids


def test_a_class_that_transformers_insists_on_stays_and_is_told_of(source_of, tmp_path, out):
    made, heard = v.byte_level("smollm", crossing=True), Listener()
    folder = v.source(source_of("qwen2"), tmp_path / "source", made, tokenizer_class="Qwen2Tokenizer")
    bitwright.quantize(folder, out, bits=8, effort="quick", reporter=heard)
    assert any("no setting in the files changes that" in notice for notice in heard.notices)
    assert (out / "tokenizer_config.json").read_bytes() == (folder / "tokenizer_config.json").read_bytes()


def test_text_beside_images_is_split_as_tokenizer_json_says(source_of, tmp_path):
    made, text = v.byte_level("smollm", crossing=True), "".join(v.texts(300, 2))
    settings = {"tokenizer_class": "GPT2Tokenizer", "processor_class": "Idefics3Processor"}
    folder = v.source(source_of("idefics3"), tmp_path / "source", made, **settings)
    Idefics3ImageProcessor().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(v.TEMPLATE)
    assert images.load_processor(open_source(folder).checkpoint).tokenizer(text).input_ids == made.encode(text).ids


def test_complete_side_files_are_copied_as_they_are(dense, out):
    result = bitwright.quantize(dense, out, bits=8, effort="quick")
    assert "generation_config.json" in result.manifest.side_files
    assert all((out / file).read_bytes() == (dense / file).read_bytes() for file in result.manifest.side_files)


def test_special_tokens_that_only_their_map_names(source):
    files = {"special_tokens_map.json": {"eos_token": {"content": "<|tool|>"}, "bos_token": "<|look|>"}}
    decoder = {"0": {"content": "<|start|>", "special": True}}  # with this, Transformers does not read the map
    folder = source(v.byte_level(), None, files, bos_token=None, eos_token=None, added_tokens_decoder=decoder)
    backend = open_source(folder).tokenizer.backend
    assert (backend.bos_token_id, backend.eos_token_id) == (4, 3)


@pytest.mark.parametrize(("to", "settings"), [("mlx", {"tokenizer_class": "LlamaTokenizer"}), ("gguf", {})])
def test_a_model_with_only_sentencepieces_file(source, out, text, to, settings):
    folder = source(v.sentencepiece_model(), {"bos_token_id": 1, "eos_token_id": 2}, add_bos_token=True, **settings)
    result = bitwright.quantize(folder, out, to=to, bits=8, calibration=text, tokens=128)
    assert result.comparison.artifacts[0].kl < 0.01 and (out / "tokenizer.model").exists()
    assert [finding.code for finding in bitwright.audit(out).findings if finding.severity != "info"] == []


def test_a_damaged_sentencepiece_file_is_named(source, text):
    folder = source(v.sentencepiece_model()[:999], tokenizer_class="LlamaTokenizer")
    said = cli("plan", folder, "--bits", 4, "--calibration", text, code=2).stderr
    assert "sentencepiece cannot read its tokenizer.model" in " ".join(said.split())


def test_a_template_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(turns, "MOST_SECONDS", 0.5)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    assert "runs for over" in turns.turns_of(endless, "", "").fault

"""Faults in how a GGUF splits, starts and stops text, planted in one that has none."""

import json

import pytest
import vocabularies as v

import bitwright

ERROR, WARNING = "error", "warning"


def findings(file):
    return [(finding.code, finding.severity) for finding in bitwright.audit(file).findings]


@pytest.fixture
def source(dense, tmp_path):
    return lambda *arguments, **settings: v.source(dense, tmp_path / "source", *arguments, **settings)


@pytest.mark.families
@pytest.mark.parametrize("rule", ["gpt-2", "smollm", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-v3"])
def test_a_sound_vocabulary_is_clean(source, tmp_path, rule):
    folder = source(v.byte_level(rule, 3000))
    assert not findings(v.vocabulary_file(folder, tmp_path / "alone.gguf"))
    assert not findings(v.vocabulary_file(folder, folder / "beside.gguf"))


@pytest.mark.parametrize(
    ("rule", "changes", "expected"),
    [
        ("qwen2", {"pre": None}, ("pre-tokenizer-missing", ERROR)),
        ("qwen2", {"pre": "default"}, ("pre-tokenizer-missing", ERROR)),
        ("dbrx", {"pre": "gpt-2"}, ("pre-tokenizer-wrong", ERROR)),
        ("dbrx", {"pre": "qwen2"}, ("pre-tokenizer-wrong", ERROR)),
        ("smollm", {"pre": "gpt-2"}, ("pre-tokenizer-wrong", WARNING)),
        ("qwen2", {"eos_token_id": None}, ("stop-missing", ERROR)),
        ("qwen2", {"eos_token_id": 99999}, ("stop-missing", ERROR)),
        ("qwen2", {"eos_token_id": 2}, ("stop-missing", ERROR)),
        ("qwen2", {"bos_token_id": None, "add_bos_token": True}, ("bos-missing", ERROR)),
        ("qwen2", {"chat_template": "{{ bos_token }}" + v.TEMPLATE}, ("bos-doubled", ERROR)),
        ("qwen2", {"add_eos_token": True}, ("eos-appended", WARNING)),
        ("qwen2", {"chat_template": "{% for"}, ("template-invalid", WARNING)),
        ("qwen2", {"chat_template": None}, ("template-missing", "info")),
    ],
)
def test_faults_that_the_file_alone_shows(source, tmp_path, rule, changes, expected):
    file = v.vocabulary_file(source(v.byte_level(rule, 3000)), tmp_path / "alone.gguf", **changes)
    assert findings(file) == [expected]


@pytest.mark.parametrize(
    ("single", "changes", "expected"),
    [
        (None, {"pre": "llama-bpe"}, ("pre-tokenizer-wrong", ERROR)),
        (None, {"eot_token_id": None}, ("stop-missing", WARNING)),
        ("<|start|> $A", {"add_bos_token": False}, ("bos-missing", ERROR)),
        (None, {"add_bos_token": True, "bos_token_id": 4}, ("bos-unwanted", WARNING)),
    ],
)
def test_faults_that_the_files_beside_it_show(source, tmp_path, single, changes, expected):
    folder = source(v.byte_level(single=single), {"eos_token_id": [1, 2]})
    assert findings(v.vocabulary_file(folder, folder / "beside.gguf", **changes)) == [expected]
    assert not findings(v.vocabulary_file(folder, tmp_path / "alone.gguf", **changes))


def test_a_llama_that_adds_no_bos(source, tmp_path):
    folder = source(v.sentencepiece_model(), tokenizer_class="LlamaTokenizer", add_bos_token=True, chat_template="a")
    assert not findings(v.vocabulary_file(folder, tmp_path / "a.gguf"))
    assert findings(v.vocabulary_file(folder, tmp_path / "b.gguf", add_bos_token=False)) == [("bos-missing", WARNING)]


def test_files_beside_it_that_are_damaged_or_anothers_are_passed_over(source):
    folder = source(v.byte_level())
    file, sound = v.vocabulary_file(folder, folder / "a.gguf"), json.loads((folder / "tokenizer.json").read_text())
    odd = [sound | {key: value} for key in ("model", "pre_tokenizer", "post_processor") for value in (3, {"type": []})]
    for content in ("{", "[]", v.byte_level("gpt-2").to_str(), *map(json.dumps, odd)):
        (folder / "tokenizer.json").write_text(content, encoding="utf-8")
        assert not findings(file)


@pytest.mark.parametrize("key", ["pre", "model", "tokens", "merges", "token_type", "eos_token_id", "chat_template"])
def test_a_key_of_the_wrong_type_does_not_break_the_audit(source, tmp_path, key):
    folder = source(v.byte_level())
    for value in (1.5, [7, 8], ["a"]):
        assert bitwright.audit(v.vocabulary_file(folder, tmp_path / "a.gguf", **{key: value})).bytes_read

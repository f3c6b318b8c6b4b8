"""llama.cpp splits, starts and stops text as the source's tokenizer does, or the user is told."""

import json

import gguf
import pytest
import tiny
import vocabularies as v
from running import Listener, open_source
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.tokenizer.check import copied_differences, differences
from bitwright.formats.gguf.tokenizer.pretokenizers import IGNORE_MERGES, INEXACT, RULES
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS

WRITTEN = ["gpt-2", "smollm", "dbrx", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-v3"]


@pytest.fixture
def source(dense, tmp_path):
    return lambda *arguments, **settings: v.source(dense, tmp_path / "source", *arguments, **settings)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "vocabulary.gguf"


def notices(folder):
    return differences(open_source(folder).tokenizer)


def test_every_rule_is_among_those_tried():
    assert {RULES[rule] for rule in WRITTEN} == set(RULES.values())


@pytest.mark.system
@pytest.mark.parametrize("rule", WRITTEN)
def test_random_texts_get_the_tokens_of_tokenizer_json(source, file, rule):
    made = v.byte_level(rule, 3000, crossing=True)
    made.model.ignore_merges = rule in IGNORE_MERGES
    folder = source(made, tokenizer_class="GPT2Tokenizer")  # a class that has a rule of its own
    text = "<|turn|>".join(v.texts(3000, 1, v.PLAIN) if rule in INEXACT else v.texts(3000, 1))
    assert v.llama_tokens(v.vocabulary_file(folder, file), text) == made.encode(text).ids
    assert open_either(file).get("tokenizer.ggml.pre") == rule
    assert len(notices(folder)) == (rule in INEXACT)
    for other in (other for other in WRITTEN if RULES[other] != RULES[rule]):
        assert v.byte_level(other, 3000, crossing=True).encode(text[:20_000]).ids != made.encode(text[:20_000]).ids


@pytest.mark.system
def test_digits_that_a_step_of_their_own_splits_off(source, out):
    made, text = v.byte_level("gpt-2"), "x = [\n    1,\n    22,\n]\n\n1. a"
    undivided = made.encode(text).ids
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    folder = source(made, tokenizer_class="GPT2Tokenizer")
    assert open_source(folder).tokenizer.encode(text).tolist() == made.encode(text).ids != undivided
    bitwright.quantize(folder, out, to="gguf", bits=8, effort="quick")
    assert v.llama_tokens(out / "model.gguf", text) == made.encode(text).ids
    assert not bitwright.audit(out).findings


@pytest.mark.system
@pytest.mark.parametrize("settings", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_random_texts_get_the_tokens_of_sentencepiece(source, file, settings):
    model = v.sentencepiece_model()
    folder = source(model, tokenizer_class="LlamaTokenizer", add_bos_token=True, **settings)
    text, tokenizer = tiny.words(2000, 1) + "".join(v.texts(300, 1)), open_source(folder).tokenizer
    assert v.llama_tokens(v.vocabulary_file(folder, file), text) == [1, *tokenizer.encode(text).tolist()]
    if "legacy" in settings:
        text = " ".join(text.split())
        assert v.llama_tokens(file, text) == [1, *SentencePieceProcessor(model_proto=model).encode(text)]
    agrees = [v.llama_tokens(file, text)[1:] == tokenizer.encode(text).tolist() for text in ("a</s>ka", " ka")]
    assert all(agrees) == (not notices(folder)) and agrees[0] == (settings != {"legacy": False})


@pytest.mark.system
@pytest.mark.parametrize("single", [None, "<|start|> $A", "<|turn|> $A", "<|start|> $A <|turn|>"])
@pytest.mark.parametrize("named", ["<|start|>", None])
def test_the_tokens_around_a_text_are_the_post_processors(source, file, single, named):
    made = v.byte_level(single=single)
    v.vocabulary_file(source(made, bos_token=named), file)
    assert v.llama_tokens(file, "the 22") == made.encode("the 22").ids


@pytest.mark.system
@pytest.mark.parametrize(
    ("config", "generation", "settings", "stops"),
    [
        ([1, 2, 3], None, {}, {1, 2, 3}),
        (2, [3], {}, {1, 2, 3}),
        (100, [1], {}, {1}),  # a class's default, which is an ordinary token
        (1, [5, 1, 2, 3], {}, {1, 2, 3}),
        (3, None, {"eos_token": None, "chat_template": None}, {3}),
        (1, None, {"chat_template": v.TEMPLATE.replace("<|stop|>", "<|look|>\n")}, {1, 4}),
    ],
)
def test_stops_arrive_from_wherever_they_are_kept(source, file, config, generation, settings, stops):
    files = generation and {"generation_config.json": {"eos_token_id": generation}}
    v.vocabulary_file(source(v.byte_level(), {"eos_token_id": config}, files, **settings), file)
    assert v.llama_stops(file) == stops | {5}


@pytest.mark.system
def test_llama_cpp_knows_these_stops_by_name(source, tmp_path):
    # It drops <|end|> beside the tokens of gpt-oss and Solar, and </s> beside Gemma's.
    apart = {"<|end|>", "</s>"}
    for number, names in enumerate((KNOWN_STOPS - apart, apart)):
        made, folder = v.byte_level(), tmp_path / "source"
        made.add_special_tokens(sorted(names))
        made.save(str(folder / "tokenizer.json")) if number else source(made)
        stops = v.llama_stops(v.vocabulary_file(folder, tmp_path / f"{number}.gguf"))
        assert names <= set(map(made.id_to_token, stops))


def test_a_stop_that_has_no_key_is_named_before_the_work_and_on_the_card(source, out):
    class Early(Listener):
        def notice(self, message):
            self.notices.append((message, "Rounding" in self.stages))

    folder, heard = source(v.byte_level(), {"eos_token_id": [1, 2, 3, 4]}), Early()
    bitwright.quantize(folder, out, to="gguf", bits=8, effort="quick", reporter=heard)
    assert [late for notice, late in heard.notices if "goes on after <|look|>" in notice] == [False]
    assert "Rounding" in heard.stages and "holds three stop tokens" in (out / "README.md").read_text()


@pytest.mark.system
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda made: setattr(made, "normalizer", normalizers.NFC()), "(NFC)"),
        (lambda made: made.add_tokens([AddedToken("<x>", lstrip=True)]), "strips the spaces"),
        (lambda made: made.add_tokens([AddedToken("he", single_word=True)]), "whole word"),
        (
            lambda made: setattr(made, "post_processor", v.byte_level(single="<|start|> <|turn|> $A").post_processor),
            "one BOS",
        ),
    ],
)
def test_what_llama_cpp_cannot_do_is_said(source, file, change, word):
    made, text = v.byte_level(), "e\u0301 the <x>"
    change(made)
    folder = source(made)
    assert v.llama_tokens(v.vocabulary_file(folder, file), text) != made.encode(text).ids
    assert [notice for notice in notices(folder) if word in notice]


def test_a_word_that_only_ignore_merges_makes(source):
    described = json.loads(v.byte_level().to_str())
    described["model"] |= {"ignore_merges": True, "merges": described["model"]["merges"][:-1]}
    (notice,) = notices(source(Tokenizer.from_str(json.dumps(described))))
    assert "ignore_merges" in notice


def test_a_setting_that_tokenizer_json_overrules_is_said(source):
    (notice,) = notices(source(v.byte_level(), add_bos_token=True))
    assert "add_bos_token" in notice


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, []),
        ({"pre": "deepseek-r1-qwen"}, []),
        ({"pre": "gpt-2"}, ["The source's is qwen2"]),
        ({"eos_token_id": 0}, ["does not stop at '<|stop|>'"]),
        ({"add_bos_token": True, "chat_template": None}, ["BOS", "chat template"]),
    ],
)
def test_the_faults_of_a_file_that_gives_the_metadata_are_said(source, file, changes, words):
    folder = source(v.byte_level())
    donor = open_either(v.vocabulary_file(folder, file, **changes))
    said = copied_differences(donor.fields, open_source(folder).tokenizer, "The file")
    assert all(word in notice for word, notice in zip(words, said, strict=True))


def test_named_templates_are_all_written(source, file):
    named = [{"name": "default", "template": v.TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    fields = gguf.GGUFReader(v.vocabulary_file(source(v.byte_level(), chat_template=named), file)).fields
    assert [fields[f"tokenizer.chat_template{end}"].contents() for end in ("", ".tool_use")] == [v.TEMPLATE, "tools"]


def test_a_transformers_that_cannot_read_a_vocabulary_is_named(dense, out, tmp_path, monkeypatch):
    bitwright.quantize(dense, out, to="gguf", bpw=6, effort="quick")
    alone = next(out.glob("*.gguf")).rename(tmp_path / "alone.gguf")
    monkeypatch.delattr("transformers.integrations.gguf.gguf_tokenizer_mapping.convert_gguf_tokenizer")
    with pytest.raises(bitwright.BitwrightError, match=r"release of Transformers cannot read.*Upgrade"):
        bitwright.convert(alone, tmp_path / "float", to="float")

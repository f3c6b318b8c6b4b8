"""Find where llama.cpp will split, start or stop a GGUF's text otherwise than the model was trained to."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import regex
from gguf.constants import TokenType

from bitwright.auditing.results import Finding, finding
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.tokenizer.pretokenizers import RULES, rule_of
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS, Vocabulary
from bitwright.store.files import LocalStore
from bitwright.store.layout import CONFIG
from bitwright.store.side_files import GENERATION_CONFIG, side_settings, token_ids
from bitwright.text.template import Turns, turns_of

_KEY = "tokenizer.ggml."
_EDIT = "with gguf-new-metadata, or convert the model again."
_SET = "with gguf-set-metadata, or convert the model again."
#: Only the first merges are judged, since later ones may have been added to a finished vocabulary.
_MERGES_READ = 20_000
#: Byte-level BPE spells these bytes as the characters from 256 on, and `_BYTES` maps those back.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = dict(enumerate(_UNPRINTABLE, 256))
_STANDARD_BOS = ("<s>", "<bos>", "<|begin_of_text|>")
# Granite 3 has StarCoder's single digits, and its tokenizer.json does not split them off.
_GRANITE = {"<|end_of_text|>", "<fim_prefix>"}


class _Source(NamedTuple):
    """The original's files say this, as far as it is known: its splitting rule, whether it adds BOS, and its stops."""

    rule: str | None = None
    adds_bos: bool | None = None
    stops: Sequence[int] = ()


def check_vocabulary(model: GgufModel) -> list[Finding]:
    """Return the findings on a GGUF's splitting rule, stop tokens, BOS token and chat template."""
    vocabulary = Vocabulary(model.fields)
    if not vocabulary.tokens:
        return []
    source = _source_beside(model, vocabulary)
    template = vocabulary.template
    turns = turns_of(template, vocabulary.token("bos"), vocabulary.token("eos")) if template else Turns()
    findings = [
        *_check_rule(vocabulary, source.rule),
        *_check_stops(vocabulary, turns, source.stops),
        *_check_bos(vocabulary, turns, source.adds_bos, model.architecture),
    ]
    if turns.fault:
        message = f"The chat template cannot be rendered: {turns.fault}."
        findings += finding("template-invalid", "warning", ["tokenizer.chat_template"], message, f"Replace it {_EDIT}")
    return findings


def _source_beside(model: GgufModel, vocabulary: Vocabulary) -> _Source:
    """Return what the files in a local GGUF's folder say, if they are sound and of its vocabulary."""
    if isinstance(model.store, LocalStore):
        folder = Path(model.store.locate(""))
        with suppress(BitwrightError, LookupError, TypeError, AttributeError):
            return _read_source(folder, vocabulary)
    return _Source()


def _read_source(folder: Path, vocabulary: Vocabulary) -> _Source:
    described = side_settings(folder, "tokenizer.json")
    ids = described["model"]["vocab"]
    if not ids or [ids.get(token) for token in vocabulary.tokens[: len(ids)]] != list(range(len(ids))):
        return _Source()
    processor = described.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    adds_bos = any("SpecialToken" in piece for step in steps for piece in step.get("single", ())[:1])
    disputed = side_settings(folder, "tokenizer_config.json").get("add_bos_token") and not adds_bos
    stops = token_ids("eos_token_id", side_settings(folder, GENERATION_CONFIG) or side_settings(folder, CONFIG))
    return _Source(rule_of(described), None if disputed else adds_bos, stops)


def _check_rule(vocabulary: Vocabulary, original: str | None) -> list[Finding]:
    """Judge the file's splitting rule by the `original` one or, without that, by the tokens that its merges make."""
    key = [f"{_KEY}pre"]
    rule = vocabulary.rule
    if vocabulary.kind != "gpt2":
        return []
    better = vocabulary.better_rule(original)
    remedy = f"Set it to {better or 'the rule of tokenizer.json'} {_EDIT}"
    if rule == "default":
        message = "No pre-tokenizer is named, so llama.cpp splits text by a rule that is not the model's."
        return finding("pre-tokenizer-missing", "error", key, message, remedy)
    if better:
        message = f"The pre-tokenizer is {rule}, but the tokenizer.json beside it splits text as {better} does."
        return finding("pre-tokenizer-wrong", "error", key, message, remedy)
    if rule not in RULES or original:
        return []
    words = _merged_words(vocabulary)
    patterns = [regex.compile(pattern) for pattern in RULES[rule]]
    cut = [word for word in words if any(_cuts(pattern, word) for pattern in patterns)]
    if len(cut) > max(2, len(words) // 1000):
        message = f"The pre-tokenizer, {rule}, cuts through {len(cut)} of the vocabulary's tokens, such as {cut[0]!r}."
        return finding("pre-tokenizer-wrong", "error", key, message, remedy)
    single_digits = len(words) >= 1000 and not any(re.search("[0-9]{2}", word) for word in words)
    if single_digits and RULES[rule] == RULES["gpt-2"] and not _GRANITE.issubset(vocabulary.tokens):
        message = f"No token has two digits, so the model splits digits off first. Its pre-tokenizer, {rule}, does not."
        return finding("pre-tokenizer-wrong", "warning", key, message, f"Set it to smollm {_EDIT}")
    return []


def _cuts(pattern: regex.Pattern[str], word: str) -> bool:
    """Tell whether a pattern splits a token in each of a few contexts, since the token may end a longer word."""
    for lead in ("", "a", "."):
        text = lead + word
        if not any(len(lead) < edge < len(text) for found in pattern.finditer(text) for edge in found.span()):
            return False
    return True


def _merged_words(vocabulary: Vocabulary) -> list[str]:
    """Return the text that each merge makes, where that is whole characters."""
    words = []
    for merge in vocabulary.listed("merges", str)[:_MERGES_READ]:
        data = merge.replace(" ", "").translate(_BYTES).encode("latin-1", "ignore")
        word = data[:100].decode(errors="replace")
        if "\ufffd" not in word:
            words.append(word)
    return words


def _check_stops(vocabulary: Vocabulary, turns: Turns, stops: Sequence[int]) -> list[Finding]:
    if vocabulary.get("eos_token_id") != vocabulary.id_of("eos") and vocabulary.token("eos") not in KNOWN_STOPS:
        message = f"There is no valid EOS token, so llama.cpp stops at {vocabulary.token('eos')!r}."
        return finding("stop-missing", "error", [f"{_KEY}eos_token_id"], message, f"Set it {_EDIT}")
    kinds = zip(vocabulary.tokens, vocabulary.listed("token_type", int), strict=False)
    specials = [token for token, kind in kinds if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and token.strip()]
    remedy = f"Set {_KEY}eot_token_id to it {_EDIT}"
    if missed := turns.missed_stop(specials, vocabulary.stops):
        message = "The chat template ends an answer with this token, and llama.cpp does not stop there."
        return finding("stop-missing", "error", [missed], message, remedy)
    message = "The config beside it stops at these tokens, and llama.cpp does not."
    listed = vocabulary.missed_stops(stops)
    return finding("stop-missing", "warning", listed, message, f"Give them as stop strings, or set one {_EDIT}")


def _check_bos(vocabulary: Vocabulary, turns: Turns, source_adds_bos: bool | None, architecture: str) -> list[Finding]:
    bos = vocabulary.token("bos")
    key = [f"{_KEY}add_bos_token"]
    used = vocabulary.adds_bos or bool(bos and turns.start.startswith(bos))
    if used and vocabulary.get("bos_token_id") != vocabulary.id_of("bos") and bos not in _STANDARD_BOS:
        message = f"There is no valid BOS token, so llama.cpp starts text with {bos!r}."
        return finding("bos-missing", "error", [f"{_KEY}bos_token_id"], message, f"Set it {_EDIT}")
    # Where llama.cpp adds the token, it drops the first that the template gives. So it takes two to double it.
    if bos and turns.start.startswith(2 * bos):
        message = f"The chat template starts with {bos!r} twice."
        remedy = f"Correct it {_EDIT}"
        return finding("bos-doubled", "error", ["tokenizer.chat_template"], message, remedy)
    if source_adds_bos and not vocabulary.adds_bos:
        message = "The tokenizer.json beside it starts every text with a token, and llama.cpp does not."
        return finding("bos-missing", "error", key, message, f"Set it to true {_SET}")
    if source_adds_bos is False and vocabulary.adds_bos and not turns.start.startswith(bos):
        message = f"llama.cpp starts every text with {bos!r}, and the tokenizer.json beside it does not."
        return finding("bos-unwanted", "warning", key, message, f"Set it to false {_SET}")
    if source_adds_bos is None and not used and bos in _STANDARD_BOS and architecture.startswith(("llama", "gemma")):
        message = f"llama.cpp does not start plain text with {bos!r}, which most models of this kind need."
        return finding("bos-missing", "warning", key, message, f"Set it to true {_SET}")
    if vocabulary.get("add_eos_token") is True and vocabulary.template:
        message = "llama.cpp appends the EOS token to every chat prompt."
        remedy = f"Set it to false {_SET}"
        return finding("eos-appended", "warning", [f"{_KEY}add_eos_token"], message, remedy)
    return []

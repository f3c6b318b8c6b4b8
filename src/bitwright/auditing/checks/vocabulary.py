"""A GGUF whose text llama.cpp will split, start or stop otherwise than the model was trained on."""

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
_MERGES_READ = 20_000  # later ones may have been added to a finished vocabulary
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = dict(enumerate(_UNPRINTABLE, 256))
_STANDARD_BOS = ("<s>", "<bos>", "<|begin_of_text|>")
# Granite 3 has StarCoder's single digits, and its tokenizer.json does not split them off.
_GRANITE = {"<|end_of_text|>", "<fim_prefix>"}


class _Source(NamedTuple):
    """What the original's files say, as far as that is known."""

    rule: str | None = None
    opens: bool | None = None
    stops: Sequence[int] = ()


def check_vocabulary(model: GgufModel) -> list[Finding]:
    vocabulary = Vocabulary(model.fields)
    if not vocabulary.tokens:
        return []
    source = _beside(model, vocabulary)
    template = vocabulary.template
    turns = turns_of(template, vocabulary.token("bos"), vocabulary.token("eos")) if template else Turns()
    message, remedy = f"The chat template cannot be rendered: {turns.fault}.", f"Replace it {_EDIT}"
    return [
        *_check_rule(vocabulary, source.rule),
        *_check_stops(vocabulary, turns, source.stops),
        *_check_bos(vocabulary, turns, source.opens, model.architecture),
        *finding("template-invalid", "warning", ["tokenizer.chat_template"] * bool(turns.fault), message, remedy),
    ]


def _beside(model: GgufModel, vocabulary: Vocabulary) -> _Source:
    """From the files in a local GGUF's folder, if they are sound and of its vocabulary."""
    if isinstance(model.store, LocalStore):
        folder = Path(model.store.locate(""))
        with suppress(BitwrightError, LookupError, TypeError, AttributeError):
            described = side_settings(folder, "tokenizer.json")
            ids, processor = described["model"]["vocab"], described.get("post_processor") or {}
            if ids and [ids.get(token) for token in vocabulary.tokens[: len(ids)]] == list(range(len(ids))):
                steps = processor.get("processors", [processor])
                opens = any("SpecialToken" in piece for step in steps for piece in step.get("single", ())[:1])
                disputed = side_settings(folder, "tokenizer_config.json").get("add_bos_token") and not opens
                stops = token_ids(
                    "eos_token_id", side_settings(folder, GENERATION_CONFIG) or side_settings(folder, CONFIG)
                )
                return _Source(rule_of(described), None if disputed else opens, stops)
    return _Source()


def _check_rule(vocabulary: Vocabulary, original: str | None) -> list[Finding]:
    key, rule = [f"{_KEY}pre"], vocabulary.rule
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
    words, patterns = _merged(vocabulary), [regex.compile(pattern) for pattern in RULES[rule]]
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
    """A token may be the end of a longer word, such as a contraction, so it gets a few beginnings."""
    for lead in ("", "a", "."):
        text = lead + word
        if not any(len(lead) < edge < len(text) for found in pattern.finditer(text) for edge in found.span()):
            return False
    return True


def _merged(vocabulary: Vocabulary) -> list[str]:
    """The text that each merge makes, where that is whole characters."""
    merges = vocabulary.listed("merges", str)[:_MERGES_READ]
    spelled = (merge.replace(" ", "").translate(_BYTES).encode("latin-1", "ignore") for merge in merges)
    return [word for data in spelled if "\ufffd" not in (word := data[:100].decode(errors="replace"))]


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


def _check_bos(vocabulary: Vocabulary, turns: Turns, opens: bool | None, architecture: str) -> list[Finding]:
    bos, key = vocabulary.token("bos"), [f"{_KEY}add_bos_token"]
    used = vocabulary.adds_bos or bool(bos and turns.start.startswith(bos))
    if used and vocabulary.get("bos_token_id") != vocabulary.id_of("bos") and bos not in _STANDARD_BOS:
        message = f"There is no valid BOS token, so llama.cpp starts text with {bos!r}."
        return finding("bos-missing", "error", [f"{_KEY}bos_token_id"], message, f"Set it {_EDIT}")
    # Where llama.cpp adds the token, it drops the first that the template gives. So it takes two to double it.
    if bos and turns.start.startswith(2 * bos):
        message, remedy = f"The chat template starts with {bos!r} twice.", f"Correct it {_EDIT}"
        return finding("bos-doubled", "error", ["tokenizer.chat_template"], message, remedy)
    if opens and not vocabulary.adds_bos:
        message = "The tokenizer.json beside it starts every text with a token, and llama.cpp does not."
        return finding("bos-missing", "error", key, message, f"Set it to true {_SET}")
    if opens is False and vocabulary.adds_bos and not turns.start.startswith(bos):
        message = f"llama.cpp starts every text with {bos!r}, and the tokenizer.json beside it does not."
        return finding("bos-unwanted", "warning", key, message, f"Set it to false {_SET}")
    if opens is None and not used and bos in _STANDARD_BOS and architecture.startswith(("llama", "gemma")):
        message = f"llama.cpp does not start plain text with {bos!r}, which most models of this kind need."
        return finding("bos-missing", "warning", key, message, f"Set it to true {_SET}")
    if vocabulary.get("add_eos_token") is True and vocabulary.template:
        message, remedy = "llama.cpp appends the EOS token to every chat prompt.", f"Set it to false {_SET}"
        return finding("eos-appended", "warning", [f"{_KEY}add_eos_token"], message, remedy)
    return []

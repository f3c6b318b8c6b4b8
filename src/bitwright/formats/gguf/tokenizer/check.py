"""Find where llama.cpp will split, start or stop text otherwise than the source's tokenizer does."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers.models import BPE

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.tokenizer.pretokenizers import IGNORE_MERGES, INEXACT, rule_of, steps_of
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS, STOP_KEYS, Vocabulary
from bitwright.formats.gguf.tokenizer.write import merges_of, splitting_rule, stop_ids
from bitwright.text.tokenizer import Tokenizer

_SPACE = "▁"
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
#: The steps that llama.cpp does for a SentencePiece vocabulary. The last finds nothing to split after the second.
_BUILT_IN = (
    _PREPEND_SPACE,
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)


def differences(tokenizer: Tokenizer) -> list[str]:
    """Return the notices for a vocabulary that Bitwright writes, or refuse one that it cannot write."""
    rule = splitting_rule(tokenizer)
    described = tokenizer.describe()
    splitting = _byte_level_notices(described, rule) if rule else _sentencepiece_notices(described)
    in_chats = [*_bos_eos_notices(tokenizer), *_stop_notices(tokenizer)] if tokenizer.generates else []
    return [*splitting, *_added_token_notices(described), *in_chats]


def copied_differences(fields: Mapping[str, Field], tokenizer: Tokenizer, origin: str) -> Iterator[str]:
    """Yield the notices for a vocabulary that is taken from elsewhere. `origin` says from where, to begin each one."""
    copied = Vocabulary(fields)
    added = {index: token for index, token in enumerate(copied.tokens) if token in tokenizer.added}
    if not tokenizer.agrees_with(added):
        yield f"{origin} has other special tokens than the source, and the output has them too."
    if tokenizer.backend.is_fast and (rule := copied.better_rule(rule_of(tokenizer.describe()))):
        yield f"{origin} splits text by the rule {copied.rule}, and so does the output. The source's is {rule}."
    if not tokenizer.generates:
        return
    if missed := copied.missed_stops(tokenizer.stops):
        yield f"{origin} does not stop at {_listed(missed)}, and nor does the output. Give it as a stop string."
    opening = [copied.id_of("bos")] if copied.adds_bos else []
    if opening != tokenizer.opening:
        yield f"{origin} has another rule for the BOS token than the source, and the output has it too."
    if tokenizer.template and copied.template.strip() != tokenizer.template.strip():
        yield f"{origin} lacks the source's chat template, and so does the output. Give llama.cpp --chat-template-file."


def _byte_level_notices(described: dict[str, Any], rule: str) -> Iterator[str]:
    yield from _skipped_step_notices(steps_of(described, "normalizer"))
    if rule in INEXACT:
        yield (
            f"llama.cpp only comes near this tokenizer's splitting rule, {rule}. Words with combining marks, or whose "
            "case changes beside a letter beyond ASCII, may get other tokens."
        )
    model = described["model"]
    if bool(model.get("ignore_merges")) != (rule in IGNORE_MERGES):
        # The setting matters only for the tokens that the merges alone do not produce.
        merging = BPE(model["vocab"], merges_of(described))
        added = {token["content"] for token in described["added_tokens"]}
        words = [word for word in model["vocab"] if word not in added and len(merging.tokenize(word)) > 1]
        if words:
            yield f"llama.cpp cannot follow this tokenizer's ignore_merges, so {_listed(words)} may get other tokens."


def _sentencepiece_notices(described: dict[str, Any]) -> Iterator[str]:
    steps = [*steps_of(described, "normalizer"), *steps_of(described, "pre_tokenizer")]
    yield from _skipped_step_notices([step for step in steps if step not in _BUILT_IN and step["type"] != "Metaspace"])
    pieces = described["model"]["vocab"].keys() - {token["content"] for token in described["added_tokens"]}
    for step in (step for step in steps if step["type"] == "Metaspace"):
        if step["prepend_scheme"] == "first":
            yield "llama.cpp puts a space after each special token and before a leading space. This tokenizer does not."
        if step["prepend_scheme"] == "always":
            yield "llama.cpp adds a space to text that already starts with one. This tokenizer does not."
        if step["split"] and any(_SPACE in piece[1:] for piece in pieces):
            yield "llama.cpp merges tokens across spaces. This tokenizer does not."
    normalized = [token["content"] for token in described["added_tokens"] if token["normalized"]]
    if normalized and _PREPEND_SPACE in steps:
        yield f"This tokenizer takes the space before {_listed(normalized)} as part of that token. llama.cpp does not."
    if unmerged := _extra_merges(pieces, merges_of(described)):
        yield f"llama.cpp merges any two tokens that spell a third, so it makes {_listed(unmerged)} more often."
    if any(f"<0x{byte:02X}>" not in described["model"]["vocab"] for byte in range(256)):
        yield "This vocabulary lacks tokens for some bytes, and llama.cpp fails on a character that needs one."


def _extra_merges(pieces: set[str], merges: list[tuple[str, str]]) -> list[str]:
    """Return the pieces that two others spell, although no merge joins those two."""
    pairs = set()
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                pairs.add((piece[:cut], piece[cut:]))
    return sorted({first + second for first, second in pairs.difference(merges)})


def _skipped_step_notices(steps: list[dict[str, Any]]) -> Iterator[str]:
    if names := ", ".join(dict.fromkeys(step["type"] for step in steps)):
        yield f"llama.cpp skips a step of this tokenizer ({names}), so text that the step changes gets other tokens."


def _added_token_notices(described: dict[str, Any]) -> Iterator[str]:
    added = described["added_tokens"]
    if stripping := [token["content"] for token in added if token["lstrip"] or token["rstrip"]]:
        yield f"This tokenizer strips the spaces beside {_listed(stripping)}. llama.cpp keeps them."
    if words := [token["content"] for token in added if token["single_word"]]:
        yield f"This tokenizer finds {_listed(words)} only as a whole word. llama.cpp also finds it inside one."
    if plain := sorted(KNOWN_STOPS.intersection(described["model"]["vocab"]) - {token["content"] for token in added}):
        yield f"llama.cpp takes {_listed(plain)} for a stop token, by its name. To this tokenizer it is plain text."


def _bos_eos_notices(tokenizer: Tokenizer) -> Iterator[str]:
    backend = tokenizer.backend
    opening = tokenizer.opening
    closing = tokenizer.closing
    names = backend.convert_ids_to_tokens
    template = tokenizer.template or ""
    chat_start = tokenizer.turns.start
    for key in tokenizer.overruled:
        yield f"tokenizer_config.json's {key} disagrees with tokenizer.json, which the output follows."
    if lost := opening[1:] + closing[1:]:
        yield f"llama.cpp adds at most one BOS and one EOS token to a text, so it leaves out {_listed(names(lost))}."
    if opening and chat_start and not chat_start.startswith(names(opening[0])):
        yield "llama.cpp puts the BOS token before a conversation too. The chat template does not."
    if closing and template:
        yield "This tokenizer appends an EOS token to every text, and llama.cpp does so to chat prompts too."
    written_ids = {"bos_token": opening[:1] or [backend.bos_token_id], "eos_token": stop_ids(tokenizer)[:1]}
    for key, written in written_ids.items():
        if key in template and (getattr(backend, key) is None or written != [getattr(backend, f"{key}_id")]):
            yield f"llama.cpp gives the chat template another {key} than Transformers does."
    if backend.chat_template and not template:
        yield "None of the chat templates is named default, so llama.cpp uses its own. Give it --chat-template-file."


def _stop_notices(tokenizer: Tokenizer) -> Iterator[str]:
    stops = [str(name) for name in tokenizer.backend.convert_ids_to_tokens(stop_ids(tokenizer))]
    unlisted = stops[len(STOP_KEYS) :]
    if not stops:
        yield "The source names no stop token, so llama.cpp stops at one of its own choice. Set eos_token_id."
    elif missed := [name for name in unlisted if name not in KNOWN_STOPS]:
        yield f"A GGUF holds three stop tokens, so llama.cpp goes on after {', '.join(missed)}. Give it stop strings."
    elif unlisted:
        yield f"A GGUF holds three stop tokens. llama.cpp knows {', '.join(unlisted)} by name; other runtimes may not."


def _listed(tokens: list[str]) -> str:
    """Quote the first three tokens, and count the rest."""
    shown = ", ".join(map(repr, tokens[:3]))
    return f"{shown} and {len(tokens) - 3} more" if len(tokens) > 3 else shown

"""Where llama.cpp will split, start or stop text otherwise than the source's tokenizer does."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers.models import BPE

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.tokenizer.pretokenizers import IGNORE_MERGES, INEXACT, rule_of, steps_of
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS, STOP_KEYS, Vocabulary
from bitwright.formats.gguf.tokenizer.write import merges_of, splitting_rule, stop_ids
from bitwright.text.tokenizer import Tokenizer

_SPACE = "▁"
#: The steps that llama.cpp does for a SentencePiece vocabulary. The last finds nothing to split after the second.
_BUILT_IN = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)


def differences(tokenizer: Tokenizer) -> list[str]:
    """Notices for a vocabulary that is written here. Refuses one that cannot be."""
    rule, described = splitting_rule(tokenizer), tokenizer.describe()
    found = _of_bytes(described, rule) if rule else _of_pieces(described)
    return [*found, *_of_added(described), *_of_ends(tokenizer), *_of_stops(tokenizer)]


def copied_differences(fields: Mapping[str, Field], tokenizer: Tokenizer, place: str) -> Iterator[str]:
    """Notices for a vocabulary that is taken from elsewhere."""
    theirs = Vocabulary(fields)
    if not tokenizer.agrees_with(dict(filter(lambda pair: pair[1] in tokenizer.added, enumerate(theirs.tokens)))):
        yield f"{place} has other special tokens than the source, and the output has them too."
    if tokenizer.backend.is_fast and (rule := theirs.better_rule(rule_of(tokenizer.describe()))):
        yield f"{place} splits text by the rule {theirs.rule}, and so does the output. The source's is {rule}."
    if missed := theirs.missed_stops(tokenizer.stops):
        yield f"{place} does not stop at {_listed(missed)}, and nor does the output. Give it as a stop string."
    if [theirs.id_of("bos")] * theirs.adds_bos != tokenizer.opening:
        yield f"{place} has another rule for the BOS token than the source, and the output has it too."
    if tokenizer.template and theirs.template.strip() != tokenizer.template.strip():
        yield f"{place} lacks the source's chat template, and so does the output. Give llama.cpp --chat-template-file."


def _of_bytes(described: dict[str, Any], rule: str) -> Iterator[str]:
    yield from _ignored(steps_of(described, "normalizer"))
    if rule in INEXACT:
        yield (
            f"llama.cpp only comes near this tokenizer's splitting rule, {rule}. Words with combining marks, or whose "
            "case changes beside a letter beyond ASCII, may get other tokens."
        )
    model = described["model"]
    if bool(model.get("ignore_merges")) != (rule in IGNORE_MERGES):
        merged, added = BPE(model["vocab"], merges_of(described)), {t["content"] for t in described["added_tokens"]}
        if words := [word for word in model["vocab"] if word not in added and len(merged.tokenize(word)) > 1]:
            yield f"llama.cpp cannot follow this tokenizer's ignore_merges, so {_listed(words)} may get other tokens."


def _of_pieces(described: dict[str, Any]) -> Iterator[str]:
    steps = [*steps_of(described, "normalizer"), *steps_of(described, "pre_tokenizer")]
    yield from _ignored([step for step in steps if step not in _BUILT_IN and step["type"] != "Metaspace"])
    pieces = described["model"]["vocab"].keys() - {token["content"] for token in described["added_tokens"]}
    for step in (step for step in steps if step["type"] == "Metaspace"):
        if step["prepend_scheme"] == "first":
            yield "llama.cpp puts a space after each special token and before a leading space. This tokenizer does not."
        if step["prepend_scheme"] == "always":
            yield "llama.cpp adds a space to text that already starts with one. This tokenizer does not."
        if step["split"] and any(_SPACE in piece[1:] for piece in pieces):
            yield "llama.cpp merges tokens across spaces. This tokenizer does not."
    normalized = [token["content"] for token in described["added_tokens"] if token["normalized"]]
    if normalized and _BUILT_IN[0] in steps:
        yield f"This tokenizer takes the space before {_listed(normalized)} as part of that token. llama.cpp does not."
    pairs = {(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces}
    if unmerged := sorted({"".join(pair) for pair in pairs.difference(merges_of(described))}):
        yield f"llama.cpp merges any two tokens that spell a third, so it makes {_listed(unmerged)} more often."
    if any(f"<0x{byte:02X}>" not in described["model"]["vocab"] for byte in range(256)):
        yield "This vocabulary lacks tokens for some bytes, and llama.cpp fails on a character that needs one."


def _ignored(steps: list[dict[str, Any]]) -> Iterator[str]:
    if names := ", ".join(dict.fromkeys(step["type"] for step in steps)):
        yield f"llama.cpp skips a step of this tokenizer ({names}), so text that the step changes gets other tokens."


def _of_added(described: dict[str, Any]) -> Iterator[str]:
    added = described["added_tokens"]
    if stripping := [token["content"] for token in added if token["lstrip"] or token["rstrip"]]:
        yield f"This tokenizer strips the spaces beside {_listed(stripping)}. llama.cpp keeps them."
    if words := [token["content"] for token in added if token["single_word"]]:
        yield f"This tokenizer finds {_listed(words)} only as a whole word. llama.cpp also finds it inside one."
    if plain := sorted(KNOWN_STOPS.intersection(described["model"]["vocab"]) - {token["content"] for token in added}):
        yield f"llama.cpp takes {_listed(plain)} for a stop token, by its name. To this tokenizer it is plain text."


def _of_ends(tokenizer: Tokenizer) -> Iterator[str]:
    backend, opening, closing = tokenizer.backend, tokenizer.opening, tokenizer.closing
    names, template, start = backend.convert_ids_to_tokens, tokenizer.template or "", tokenizer.turns.start
    for key in tokenizer.overruled:
        yield f"tokenizer_config.json's {key} disagrees with tokenizer.json, which the output follows."
    if lost := opening[1:] + closing[1:]:
        yield f"llama.cpp adds at most one BOS and one EOS token to a text, so it leaves out {_listed(names(lost))}."
    if opening and start and not start.startswith(names(opening[0])):
        yield "llama.cpp puts the BOS token before a conversation too. The chat template does not."
    if closing and template:
        yield "This tokenizer appends an EOS token to every text, and llama.cpp does so to chat prompts too."
    for key, written in (("bos_token", [*opening, backend.bos_token_id][:1]), ("eos_token", stop_ids(tokenizer)[:1])):
        if key in template and (getattr(backend, key) is None or written != [getattr(backend, f"{key}_id")]):
            yield f"llama.cpp gives the chat template another {key} than Transformers does."
    if backend.chat_template and not template:
        yield "None of the chat templates is named default, so llama.cpp uses its own. Give it --chat-template-file."


def _of_stops(tokenizer: Tokenizer) -> Iterator[str]:
    stops = [str(name) for name in tokenizer.backend.convert_ids_to_tokens(stop_ids(tokenizer))]
    unlisted = stops[len(STOP_KEYS) :]
    if not stops:
        yield "The source names no stop token, so llama.cpp stops at one of its own choice. Set eos_token_id."
    elif missed := [name for name in unlisted if name not in KNOWN_STOPS]:
        yield f"A GGUF holds three stop tokens, so llama.cpp goes on after {', '.join(missed)}. Give it stop strings."
    elif unlisted:
        yield f"A GGUF holds three stop tokens. llama.cpp knows {', '.join(unlisted)} by name; other runtimes may not."


def _listed(tokens: list[str]) -> str:
    return ", ".join(map(repr, tokens[:3])) + (f" and {len(tokens) - 3} more" if len(tokens) > 3 else "")

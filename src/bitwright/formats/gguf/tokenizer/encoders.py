"""Write the vocabularies that encoders have, WordPiece and Unigram, and the tokens that go around an example.

llama.cpp's converter chooses the kind of vocabulary by the model's class, so it fails on a BERT with XLM-RoBERTa's.
"""

import base64
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.releases import BUILD
from bitwright.formats.gguf.tokenizer.pretokenizers import steps_of
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.text.examples import pair_template
from bitwright.text.tokenizer import Tokenizer

_SPACE = "▁"
_UNUSED_SCORE = -10_000.0
_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, str: GGUFValueType.STRING}
#: The steps of a tokenizer.json that llama.cpp does for these vocabularies, or that change nothing else.
_KNOWN_STEPS = (
    *("BertNormalizer", "BertPreTokenizer", "Precompiled", "Metaspace", "WhitespaceSplit", "Replace", "Strip"),
)


def encoder_vocabulary(tokenizer: Tokenizer, inventory: Inventory) -> tuple[dict[str, Field], list[str]]:
    """Return the keys of a WordPiece or Unigram vocabulary, or none for another kind, and notices on it."""
    described = tokenizer.describe()
    kind = described["model"]["type"]
    if kind not in ("WordPiece", "Unigram"):
        return {}, []
    known = tokenizer.vocabulary
    tokens = [known.get(index, f"[PAD{index}]") for index in range(inventory.vocabulary)]
    kinds = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(len(tokens))]
    for added in described["added_tokens"]:
        if added["id"] < len(kinds):
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    steps = {step["type"]: step for stage in ("normalizer", "pre_tokenizer") for step in steps_of(described, stage)}
    notices = []
    if skipped := [name for name in steps if name not in _KNOWN_STEPS]:
        notices.append(
            f"llama.cpp skips a step of this tokenizer ({', '.join(skipped)}), so some text gets other tokens."
        )

    if kind == "WordPiece":
        keys = _word_pieces(described["model"], steps.get("BertNormalizer", {}), tokens, kinds)
        keys["normalizer.lowercase"] |= bool(inventory.readout and inventory.readout.lowercases)
        if not (keys["normalizer.lowercase"] and keys["normalizer.strip_accents"]):
            notices.append(
                f"This tokenizer keeps capitals or accents, which llama.cpp b{BUILD} removes. Use a later build."
            )
    else:
        keys = _unigrams(described["model"], steps, tokens, kinds)
    keys |= {"pre": "default", "token_type": _array(list(map(int, kinds)), GGUFValueType.INT32)}
    special_ids = {"padding_token_id": tokenizer.backend.pad_token_id, "mask_token_id": tokenizer.backend.mask_token_id}
    keys |= {key: index for key, index in special_ids.items() if index is not None and index < len(tokens)}
    fields = {
        key: value if isinstance(value, Field) else Field(int(_TYPES[type(value)]), value)
        for key, value in keys.items()
    }
    return {f"tokenizer.ggml.{key}": field for key, field in fields.items()}, notices


def _word_pieces(
    model: dict[str, Any], normalizer: dict[str, Any], tokens: list[str], kinds: list[TokenType]
) -> dict[str, Any]:
    """WordPiece marks the pieces that continue a word, and llama.cpp marks those that start one."""
    prefix = model["continuing_subword_prefix"]

    def respelled(token: str, kind: TokenType) -> str:
        if kind is not TokenType.NORMAL:
            return token
        return token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else _SPACE + token

    lowercases = bool(normalizer.get("lowercase"))
    strips_accents = normalizer.get("strip_accents")
    return {
        "model": "bert",
        "tokens": _array(list(map(respelled, tokens, kinds)), GGUFValueType.STRING),
        "unknown_token_id": model["vocab"].get(model["unk_token"], 0),
        "normalizer.lowercase": lowercases,
        "normalizer.strip_accents": lowercases if strips_accents is None else strips_accents,
    }


def _unigrams(
    model: dict[str, Any], steps: dict[str, Any], tokens: list[str], kinds: list[TokenType]
) -> dict[str, Any]:
    """Return a Unigram vocabulary's own keys, and mark its unknown token among the `kinds`."""
    unknown = model["unk_id"] or 0
    kinds[unknown] = TokenType.UNKNOWN
    scores = [score for _, score in model["vocab"]] + [_UNUSED_SCORE] * len(tokens)
    keys = {
        "model": "t5",
        "tokens": _array(tokens, GGUFValueType.STRING),
        "scores": _array(scores[: len(tokens)], GGUFValueType.FLOAT32),
        "unknown_token_id": unknown,
        "add_space_prefix": steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        "remove_extra_whitespaces": "WhitespaceSplit" in steps or "Replace" in steps,
    }
    if characters := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        keys["precompiled_charsmap"] = _array(list(base64.b64decode(characters)), GGUFValueType.UINT8)
    return keys


def _array(values: list[Any], kind: GGUFValueType) -> Field:
    return Field(int(GGUFValueType.ARRAY), values, int(kind))


def add_example_keys(writer: GGUFWriter, tokenizer: Tokenizer, inventory: Inventory) -> None:
    """Write what llama.cpp puts around a text and between a pair, in place of what the vocabulary had for that.

    It builds a pair as BOS, query, EOS, separator, document, EOS, with each token only if its key says so.
    """
    opening = tokenizer.opening
    closing = tokenizer.closing
    around_pair = len(tokenizer.encode_example(["a", "a"])[0]) - 2 * len(tokenizer.encode("a"))
    keys: dict[str, bool | int] = {
        "add_bos_token": bool(opening),
        "add_eos_token": bool(closing),
        "add_sep_token": bool(closing) and around_pair > len(opening) + 2 * len(closing),
        "token_type_count": count(inventory.config, "type_vocab_size") or 1,
    }
    if opening:
        keys["bos_token_id"] = opening[0]
    if closing:
        keys |= {"eos_token_id": closing[0], "seperator_token_id": closing[0]}  # That is llama.cpp's spelling.
    for key, value in keys.items():
        writer.kv_data[0].pop(f"tokenizer.ggml.{key}", None)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, _TYPES[type(value)])
    if template := pair_template(tokenizer, inventory):
        writer.add_string("tokenizer.chat_template.rerank", template)

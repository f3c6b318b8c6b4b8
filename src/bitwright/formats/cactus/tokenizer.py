"""The tokenizer files that the Cactus engine reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitwright.model.tokenizer import Tokenizer
from bitwright.textfiles import write_json


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the settings of tokenizer_config.txt."""
    described, backend, template = tokenizer.describe(), tokenizer.backend, tokenizer.template
    model, vocabulary = described["model"], tokenizer.vocabulary
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", ()))
    write_lines(folder / "vocab.txt", (f"{i}\t{vocabulary[i]}" for i in sorted(vocabulary)))
    write_lines(folder / "merges.txt", ("#version: 0.2", *merges))
    if template:
        (folder / "chat_template.jinja2").write_text(template, encoding="utf-8", newline="\n")
    ids = {f"{kind}_token_id": getattr(backend, f"{kind}_token_id") for kind in ("eos", "pad", "bos", "unk")}
    sizes = {key: value for key, value in ids.items() if value is not None}
    special = {
        "special_tokens": {str(i): vocabulary[i] for i in sizes.values()},
        "additional_special_tokens": [
            {"token": token["content"], "id": token["id"]} for token in described["added_tokens"]
        ],
    }
    sizes |= {"vocab_size": len(vocabulary), "model_max_length": min(backend.model_max_length, 2**31 - 1)}
    write_json(folder / "special_tokens.json", sizes | special | ({"chat_template": template} if template else {}))
    byte_level = "ByteLevel" in str(described.get("decoder"))
    return sizes | {
        "tokenizer_type": "bpe" if model.get("type") == "BPE" else "sentencepiece",
        "vocab_format": "id_tab_token",
        "normalizer": "none" if byte_level else "metaspace",
        "decoder": "none" if byte_level else "replace_metaspace",
        "byte_fallback": bool(model.get("byte_fallback")),
        "has_chat_template": bool(template),
    }


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")

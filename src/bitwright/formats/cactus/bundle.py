"""The manifests, config and tokenizer files of a Cactus bundle."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Contents, Format
from bitwright.formats.cactus.layout import TensorFileLayout
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST, Row
from bitwright.formats.cactus.names import ADAPTERS
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.layout import CONFIG, TOKENIZERS
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import write_json

#: The fields of a row that weights_manifest.json repeats, for Cactus's graph builder.
_FOR_GRAPHS = {
    "source_name",
    "hf_name",
    "adapter_name",
    "shape",
    "precision",
    "status",
    "component",
    "scale_factor",
    "adapter_family",
    "source_names",
    "transform",
    "qdq_restore",
}


def describe_bundle(target: Format, contents: Contents, layout: Callable[[Weight, Scheme], TensorFileLayout]) -> None:
    """Write every file of a bundle but its tensors. `layout` gives the layout of each tensor's file."""
    folder = contents.folder
    adapter = ADAPTERS[target.graph.model_type]
    _write_manifests(folder, list(_rows(target, contents, layout)))
    write_json(folder / CONFIG, target.base_config())
    settings = _settings(target) | {"model_type": adapter}
    write_json(folder / "hf_config.json", settings)
    _write_settings(folder / "config.txt", dict(sorted(settings.items())))
    if any((folder / file).exists() for file in TOKENIZERS):
        tokenizer_settings = _write_tokenizer(folder, contents.tokenizer())
        _write_settings(folder / "tokenizer_config.txt", tokenizer_settings | {"model_type": adapter})


def _write_manifests(folder: Path, rows: list[Row]) -> None:
    write_json(folder / CONVERSION_MANIFEST, [row.model_dump() for row in rows])
    bindings = [row.model_dump(include=_FOR_GRAPHS) | {"output_name": row.output_file} for row in rows]
    write_json(folder / "weights_manifest.json", {"weights": bindings})
    summary = {
        "total_tensors": len(rows),
        "total_bytes": sum(row.bytes for row in rows),
        "fallback_reasons": Counter(row.fallback_reason for row in rows if row.fallback_reason),
        "counts_by_status": Counter(row.status for row in rows),
        "counts_by_component": Counter(row.component for row in rows),
        "counts_by_precision": Counter(row.precision for row in rows),
    }
    write_json(folder / "conversion_summary.json", summary)


def _write_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Write the vocabulary, merges, template and special tokens, and return the settings of tokenizer_config.txt."""
    described = tokenizer.describe()
    model = described["model"]
    vocabulary = tokenizer.vocabulary
    template = tokenizer.template
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", ()))
    _write_lines(folder / "vocab.txt", (f"{token_id}\t{vocabulary[token_id]}" for token_id in sorted(vocabulary)))
    _write_lines(folder / "merges.txt", ("#version: 0.2", *merges))
    if template:
        (folder / "chat_template.jinja2").write_text(template, encoding="utf-8", newline="\n")

    special_ids = {}
    for key in ("eos_token_id", "pad_token_id", "bos_token_id", "unk_token_id"):
        token_id = getattr(tokenizer.backend, key)
        if token_id is not None:
            special_ids[key] = token_id
    longest = min(tokenizer.backend.model_max_length, 2**31 - 1)
    common = special_ids | {"vocab_size": len(vocabulary), "model_max_length": longest}
    special = common | {
        "special_tokens": {str(token_id): vocabulary[token_id] for token_id in special_ids.values()},
        "additional_special_tokens": [
            {"token": token["content"], "id": token["id"]} for token in described["added_tokens"]
        ],
    }
    if template:
        special["chat_template"] = template
    write_json(folder / "special_tokens.json", special)

    byte_level = "ByteLevel" in str(described.get("decoder"))
    return common | {
        "tokenizer_type": "bpe" if model.get("type") == "BPE" else "sentencepiece",
        "vocab_format": "id_tab_token",
        "normalizer": "none" if byte_level else "metaspace",
        "decoder": "none" if byte_level else "replace_metaspace",
        "byte_fallback": bool(model.get("byte_fallback")),
        "has_chat_template": bool(template),
    }


def _write_settings(path: Path, settings: dict[str, Any]) -> None:
    """Write `key=value` lines. Dictionaries, nulls and values of several lines have no such form, and are left out."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    lines = (f"{key}={text(value)}" for key, value in settings.items() if not isinstance(value, dict | None))
    _write_lines(path, (line for line in lines if "\n" not in line))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def _component(weight: Weight) -> str:
    if weight.role in TOWERS:
        return str(weight.role.value)
    return "embedding" if weight.role in (Role.EMBEDDING, Role.HEAD) else "language"


def _rows(target: Format, contents: Contents, layout: Callable[[Weight, Scheme], TensorFileLayout]) -> Iterator[Row]:
    """Yield the manifest's row for each file: one for a weight, or one for each expert of a stack."""
    for weight in target.inventory.weights.values():
        schemes = contents.schemes[weight.name]
        for index, outcome in enumerate(contents.outcomes[weight.name]):
            scheme = schemes[index % len(schemes)]
            stored = layout(weight, scheme)
            kept = scheme == FLOAT
            numbered = target.inventory.numbered_experts
            name = f"{weight.expert_module(index, numbered=numbered)}.weight" if weight.stacked else weight.name
            yield Row(
                source_name=name,
                hf_name=name,
                adapter_name=name,
                source_names=[name, *_aliases(target, weight, index)],
                output_file=outcome.stored_as[0],
                bytes=outcome.nbytes,
                shape=list(weight.shape[1:] if weight.stacked else weight.shape),
                dtype=str(TORCH_DTYPES[weight.dtype]),
                component=_component(weight),
                policy="fallback" if kept else "convert",
                status="fallback" if kept else "converted",
                precision=stored.precision,  # type: ignore[arg-type]
                bits=None if stored.precision == "FP16" else stored.bits,
                fallback_reason=f"{weight.role} tensor" if kept else None,
                gptq_used=bool(outcome.tokens) and not outcome.fallback,
                hessian_samples=outcome.tokens or 0,
                hessian_missing_reason=outcome.fallback if not outcome.tokens else None,
                adapter_family=ADAPTERS[target.graph.model_type],
                transform="none",
                qdq_restore="hf_key",
            )


def _aliases(target: Format, weight: Weight, expert: int) -> list[str]:
    """List the other name under which Cactus's graph builder looks for a Qwen expert. Other weights have none."""
    if not weight.stacked or target.inventory.numbered_experts:
        return []
    return [f"model.layers.{weight.layer}.mlp.{NUMBERED[weight.part]}_weights.{expert}"]


def _settings(target: Format) -> dict[str, Any]:
    """Return the settings of config.txt: the config's flat values, and Cactus's own names for the main sizes."""
    inventory = target.inventory
    whole = target.architecture.to_dict()
    text = whole.get("text_config") or whole
    heads = text["num_attention_heads"]
    rope = text.get("rope_parameters") or {}
    widths = [
        weight.shape[-2]
        for weight in inventory.weights.values()
        if weight.role is Role.MLP and weight.part in ("up_proj", "w3")
    ]
    settings = {key: value for key, value in (text | whole).items() if not (key[0] == "_" or isinstance(value, dict))}
    settings |= {
        "vocab_size": inventory.vocabulary,
        "hidden_dim": inventory.hidden,
        "num_layers": inventory.layers,
        "attention_heads": heads,
        "attention_kv_heads": text.get("num_key_value_heads") or heads,
        "attention_head_dim": text.get("head_dim") or inventory.hidden // heads,
        "ffn_intermediate_dim": widths[0] if widths else text.get("intermediate_size", 0),
        "context_length": text.get("max_position_embeddings"),
        "rope_theta": rope.get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "layer_norm_eps": text.get("rms_norm_eps") or text.get("norm_eps"),
        "decoder_start_token_id": text.get("bos_token_id") or 0,
        "num_experts": inventory.experts,
        "num_shared_experts": 0,
        "num_top_experts": inventory.top_k,
        "num_experts_per_tok": inventory.top_k,
        "moe_every_n_layers": 0,
        "tie_word_embeddings": inventory.tied,
    }
    if "linear_key_head_dim" in text:
        key_width = text["linear_key_head_dim"] * text["linear_num_key_heads"]
        settings["linear_q_proj_dim"] = key_width
        settings["linear_k_proj_dim"] = key_width
        settings["linear_v_proj_dim"] = text["linear_value_head_dim"] * text["linear_num_value_heads"]
    return {key: value for key, value in settings.items() if value is not None}

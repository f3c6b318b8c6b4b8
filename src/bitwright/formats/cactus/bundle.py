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


_FOR_GRAPHS = {"source_name", "hf_name", "adapter_name", "shape", "precision", "status", "component", "scale_factor"}
_FOR_GRAPHS |= {"adapter_family", "source_names", "transform", "qdq_restore"}


def describe_bundle(target: Format, contents: Contents, layout: Callable[[Weight, Scheme], TensorFileLayout]) -> None:
    folder, adapter = contents.folder, ADAPTERS[target.graph.model_type]
    rows = list(_rows(target, contents, layout))
    write_json(folder / CONVERSION_MANIFEST, [row.model_dump() for row in rows])
    bindings = [row.model_dump(include=_FOR_GRAPHS) | {"output_name": row.output_file} for row in rows]
    write_json(folder / "weights_manifest.json", {"weights": bindings})
    counts = {
        f"counts_by_{key}": Counter(getattr(row, key) for row in rows) for key in ("status", "component", "precision")
    }
    reasons = Counter(row.fallback_reason for row in rows if row.fallback_reason)
    totals = {"total_tensors": len(rows), "total_bytes": sum(row.bytes for row in rows), "fallback_reasons": reasons}
    write_json(folder / "conversion_summary.json", totals | counts)
    write_json(folder / CONFIG, target.base_config())
    settings = _settings(target) | {"model_type": adapter}
    write_json(folder / "hf_config.json", settings)
    write_settings(folder / "config.txt", dict(sorted(settings.items())))
    if any((folder / file).exists() for file in TOKENIZERS):
        tokenizer = write_tokenizer(folder, contents.tokenizer())
        write_settings(folder / "tokenizer_config.txt", tokenizer | {"model_type": adapter})


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    lines = (f"{key}={text(value)}" for key, value in settings.items() if not isinstance(value, dict | None))
    write_lines(path, (line for line in lines if "\n" not in line))


def _rows(target: Format, contents: Contents, layout: Callable[[Weight, Scheme], TensorFileLayout]) -> Iterator[Row]:
    for weight in target.inventory.weights.values():
        schemes = contents.schemes[weight.name]
        for index, outcome in enumerate(contents.outcomes[weight.name]):
            scheme = schemes[index % len(schemes)]
            stored, kept = layout(weight, scheme), scheme == FLOAT
            numbered = target.inventory.numbered_experts
            name = f"{weight.expert_module(index, numbered=numbered)}.weight" if weight.stacked else weight.name
            table = weight.role in (Role.EMBEDDING, Role.HEAD)
            yield Row(
                source_name=name,
                hf_name=name,
                adapter_name=name,
                source_names=[name, *_aliases(target, weight, index)],
                output_file=outcome.stored_as[0],
                bytes=outcome.nbytes,
                shape=list(weight.shape[1:] if weight.stacked else weight.shape),
                dtype=str(TORCH_DTYPES[weight.dtype]),
                component=weight.role.value if weight.role in TOWERS else "embedding" if table else "language",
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
    """The name under which Cactus's graph builder looks for a Qwen expert."""
    if not weight.stacked or target.inventory.numbered_experts:
        return []
    return [f"model.layers.{weight.layer}.mlp.{NUMBERED[weight.part]}_weights.{expert}"]


def _settings(target: Format) -> dict[str, Any]:
    inventory, whole = target.inventory, target.architecture.to_dict()
    text = whole.get("text_config") or whole
    heads, rope = text["num_attention_heads"], text.get("rope_parameters") or {}
    widths = [w.shape[-2] for w in inventory.weights.values() if w.role is Role.MLP and w.part in ("up_proj", "w3")]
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
        settings |= dict.fromkeys(
            ("linear_q_proj_dim", "linear_k_proj_dim"), text["linear_key_head_dim"] * text["linear_num_key_heads"]
        )
        settings["linear_v_proj_dim"] = text["linear_value_head_dim"] * text["linear_num_value_heads"]
    return {key: value for key, value in settings.items() if value is not None}

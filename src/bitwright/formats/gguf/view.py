"""A GGUF model seen as a checkpoint, as far as its header allows."""

from typing import Any

from bitwright.formats.gguf.container import GgufModel
from bitwright.store.header import FLOAT_DTYPES, TensorInfo
from bitwright.store.layout import Checkpoint, Shard

_MODEL_TYPES = {"deepseek2": "deepseek_v3", "glm4moe": "glm4_moe", "glm-dsa": "glm_moe_dsa", "lfm2moe": "lfm2_moe"}
_MODEL_TYPES |= {"gpt-oss": "gpt_oss", "minimax-m2": "minimax_m2", "ernie4_5-moe": "ernie4_5_moe"}
_SETTINGS = {
    "n_routed_experts": "count",
    "num_experts_per_tok": "used_count",
    "n_group": "group_count",
    "topk_group": "group_used_count",
}


def as_checkpoint(model: GgufModel) -> Checkpoint:
    """Its float tensors are themselves; the others are runs of bytes."""
    config: dict[str, Any] = {key: model.get(f".expert_{name}") for key, name in _SETTINGS.items()}
    config["model_type"] = _MODEL_TYPES.get(model.architecture, model.architecture)
    tensors = {
        name: TensorInfo(t.kind, t.shape, t.file, t.start)
        if t.kind in FLOAT_DTYPES
        else TensorInfo("U8", (t.nbytes,), t.file, t.start)
        for name, t in model.tensors.items()
    }
    return Checkpoint(
        model.store,
        config,
        None,
        {file: Shard(*part) for file, part in model.parts.items()},
        model.missing,
        tensors,
        {},
    )

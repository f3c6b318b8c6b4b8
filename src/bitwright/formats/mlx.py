"""MLX's affine format, as mlx-lm loads it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitwright.checkpoint.header import TensorInfo
from bitwright.checkpoint.layout import Checkpoint
from bitwright.checkpoint.tensors import TORCH_DTYPES, StoredTensors
from bitwright.errors import BitwrightError
from bitwright.families.inventory import Inventory
from bitwright.families.weight import Weight
from bitwright.formats.format import Format
from bitwright.formats.packing import pack_bits, unpack_bits
from bitwright.formats.scheme import FLOAT, Scheme
from bitwright.rounding.affine import AffineGrid
from bitwright.rounding.grid import Grid, Rounded

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# mlx-lm requires these, or has other defaults for them than Transformers, so they are always spelled out.
_SPELLED_OUT = (
    "attention_bias",
    "attention_multiplier",
    "embedding_multiplier",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "logits_scaling",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "residual_multiplier",
    "rms_norm_eps",
    "tie_word_embeddings",
    "vocab_size",
)


class Mlx(Format):
    name = "mlx"
    bit_widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128)
    default_group = 64
    metadata: ClassVar[dict[str, str]] = {"format": "mlx"}

    def __init__(self, inventory: Inventory) -> None:
        super().__init__(inventory)
        self._dtype = TORCH_DTYPES[inventory.dtype]
        rope = inventory.config.get("rope_scaling") or inventory.config.get("rope_parameters")
        rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else "default"
        activation = inventory.config.get("hidden_act", "silu")
        if activation not in ("silu", "swish") or rope_type not in _ROPE_TYPES:
            raise BitwrightError(
                f"mlx-lm cannot run this model's activation ({activation}) with its rotary type ({rope_type}). "
                f"It needs silu and one of: {', '.join(_ROPE_TYPES)}."
            )

    @property
    def scale_dtype(self) -> torch.dtype:
        """The model's own dtype: any other makes MLX promote every activation to float32."""
        return self._dtype

    def packed_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return weight.parameters * scheme.bits // 8 + 2 * self.scale_dtype.itemsize * weight.parameters // scheme.group

    def grid(self, scheme: Scheme) -> Grid:
        return AffineGrid(scheme.bits, scheme.group, self.scale_dtype)

    def pack(self, weight: Weight, scheme: Scheme, rounded: Rounded) -> dict[str, Tensor]:
        module = _module(weight)
        return {
            f"{module}.weight": pack_bits(rounded.codes, scheme.bits).view(torch.uint32),
            f"{module}.scales": rounded.scales.to(self.scale_dtype),
            f"{module}.biases": rounded.biases.to(self.scale_dtype),
        }

    def keep(self, weight: Weight, values: Tensor) -> dict[str, Tensor]:
        return {f"{_module(weight)}.weight" if weight.stacked else weight.name: values}

    def config(self, schemes: Mapping[str, Scheme], architecture: Any) -> dict[str, Any]:
        config = dict(self.inventory.config)
        resolved = architecture.to_dict()
        config |= {key: resolved[key] for key in _SPELLED_OUT if resolved.get(key) is not None}
        # mlx-lm does not look inside rope_parameters, and would silently use a base of 10000.
        rope = dict(resolved["rope_parameters"])
        config["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] != "default":
            config["rope_scaling"] = rope
        parameters: Counter[Scheme] = Counter()
        modules: dict[str, Any] = {}
        for name, scheme in schemes.items():
            weight = self.inventory.weights[name]
            if scheme != FLOAT:
                parameters[scheme] += weight.parameters
            if len(weight.shape) > 1:
                modules[_module(weight)] = scheme != FLOAT and _entry(scheme)
        if parameters:
            config["quantization"] = config["quantization_config"] = _entry(parameters.most_common(1)[0][0]) | modules
        return config


def _module(weight: Weight) -> str:
    return weight.module.replace(".experts.", ".switch_mlp.") if weight.stacked else weight.module


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group, "bits": scheme.bits, "mode": "affine"}


class MlxReader:
    """Decodes an MLX checkpoint, ours or anyone's."""

    @staticmethod
    def recognizes(checkpoint: Checkpoint) -> bool:
        return isinstance(checkpoint.config.get("quantization"), dict)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.config
        self.tensors = dict(checkpoint.tensors)
        self._stored = StoredTensors(checkpoint)
        self._bits: dict[str, int] = {}
        for name in checkpoint.tensors:
            if name.endswith(".scales"):
                self._declare(name.removesuffix(".scales"))

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        if name not in self._bits:
            return self._stored.load(name, part)
        module = name.removesuffix(".weight")
        scales, biases = (self._stored.load(f"{module}.{leaf}", part).float() for leaf in ("scales", "biases"))
        return Rounded(unpack_bits(self._stored.load(name, part), self._bits[name]), scales, biases).decode()

    def _declare(self, module: str) -> None:
        block = self.config["quantization"]
        entry = block[module] if isinstance(block.get(module), dict) else block
        if entry.get("mode", "affine") != "affine":
            raise BitwrightError(f"{module} uses MLX's {entry['mode']} mode, which cannot be read. Use an affine file.")
        bits, group = entry.get("bits", 4), entry.get("group_size", 64)
        scales, biases = self.tensors.pop(f"{module}.scales"), self.tensors.pop(f"{module}.biases", None)
        words = self.tensors.get(f"{module}.weight")
        known = bits in Mlx.bit_widths and group in Mlx.group_sizes and scales.shape
        packed = (*scales.shape[:-1], scales.shape[-1] * group * bits // 32) if known else None
        if not words or not biases or (words.dtype, words.shape, biases.shape) != ("U32", packed, scales.shape):
            raise BitwrightError(
                f"The tensors of {module} do not match the {bits} bits and group {group} in config.json. "
                "Restore the config that was written with them."
            )
        self._bits[f"{module}.weight"] = bits
        self.tensors[f"{module}.weight"] = TensorInfo("F32", (*scales.shape[:-1], scales.shape[-1] * group))

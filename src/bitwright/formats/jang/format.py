"""JANG 2.0 bundles: MLX's tensors, with 1-bit, packed ternary and a Hadamard rotation besides."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Ternary
from bitwright.codecs.scheme import FLOAT, TERNARY, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Format, Writer
from bitwright.formats.jang import schema as jang
from bitwright.formats.memory import RuntimeMemory
from bitwright.formats.mlx.config import shares_indexers
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.mlx.names import is_shifted_norm
from bitwright.formats.options import Options
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.store.header import DTYPE_BITS
from bitwright.store.layout import CONFIG, INDEX
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import parse_json_object, read_bytes, read_text, write_json

VMLX = "vMLX"
RELEASE = "1.6.81"

#: The types of today's MLX that neither vMLX nor the releases of mlx-lm and mlx-vlm that it accepts have a model for.
_LACKING = """cohere2_moe cohere_compass diffusion_gemma ergo flint granite_docling hy_v4 inkling2 inkling2_loop
kolibri1 lfm3 lfm3_vl llava_onevision minicpm5_moe minicpm_ocr mistral_large4 molmo3 nemotron_h_omni qwen4 qwen4_moe
qwen4_moe_text qwen4_text unlimited_ocr""".split()  # noqa: SIM905
#: These models remove their head for each file that lacks one. vMLX shows them every file again, and they then fail.
NEED_HEAD_IN_EVERY_FILE = ("gemma3_text", "recurrent_gemma")


def why_not_vmlx(target: Format) -> str | None:
    """Give the reason why vMLX would fail on a model that MLX runs, or would compute something else."""
    if target.graph.model_type in _LACKING:
        return f"{VMLX} {RELEASE} lacks this type"
    if target.graph.model_type == "lfm2_moe":
        return f"{VMLX} {RELEASE} needs mlx-lm 0.31 for quantized experts, which routes this family by the wrong rule"
    if target.graph.model_type == "glm_moe_dsa" and shares_indexers(target):
        return f"{VMLX} {RELEASE} cannot share an indexer among its layers"
    return None


def vmlx_requirement(schemes: Mapping[Weight, Scheme]) -> str:
    """State the releases that are known to load a bundle with these schemes."""
    sentence = f"{VMLX} {RELEASE} is the oldest release known to load it."
    if any(weight.stacked and scheme != FLOAT for weight, scheme in schemes.items()):
        sentence += " It runs quantized experts only with mlx-lm 0.31: install 'mlx-lm<0.32' beside it."
    return sentence


_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")
# A parser, by what it looks for in the chat template. The first that is found wins.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm47",
    "<|tool_call_start|>": "lfm2",
    "<tool_call>": "qwen",
}


def serving_hints(inventory: Inventory, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    roles = {weight.role for weight in inventory.weights.values()}
    kinds = {layer.kind for layer in cache_layers(inventory)}
    generation, template = _object(folder / "generation_config.json"), _template(folder)
    sees, thinks = Role.VISION in roles, "<think>" in template
    capabilities = {
        "family": config["model_type"],
        "modality": "vision" if sees else "text",
        "has_vision": sees,
        "has_audio": Role.AUDIO in roles,
        "cache_type": "hybrid" if "recurrent" in kinds else "mla" if "latent" in kinds else "kv",
        "supports_tools": "tools" in template,
        "supports_thinking": thinks,
        "tool_parser": next((parser for mark, parser in _TOOL_PARSERS.items() if mark in template), None),
        "reasoning_parser": "qwen3" if thinks and config["model_type"].startswith("qwen") else None,
    }
    stop = generation.get("eos_token_id", config.get("eos_token_id"))
    context = count(config, "max_position_embeddings")
    chat = {
        "sampling_defaults": {key: generation[key] for key in _SAMPLING if generation.get(key) is not None},
        "stop_token_ids": [stop] if isinstance(stop, int) else stop,
        "context_length": context and {"native": context},
    }
    architecture = {
        "type": config["model_type"],
        "has_vision": sees,
        "has_ssm": "recurrent" in kinds,
        "has_moe": bool(inventory.experts),
        "num_hidden_layers": inventory.layers,
    }
    return {
        "architecture": architecture,
        "capabilities": {key: value for key, value in capabilities.items() if value is not None},
        "chat": {key: value for key, value in chat.items() if value},
    }


def _object(path: Path) -> dict[str, Any]:
    return parse_json_object(read_bytes(path), path.name) if path.exists() else {}


def _template(folder: Path) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    settings = _object(folder / "tokenizer_config.json") | _object(folder / "chat_template.json")
    return str(settings.get("chat_template") or "")


_VISION_PATH = "vMLX does that only for vision-language models"
#: vMLX takes no other for packed ternary. Beside bfloat16 tensors, MLX then computes in float32.
_TERNARY_SCALES = torch.float16
#: More than any model multiplies its embedding by. Gemma's factor is the square root of its width.
_EMBEDDING_GAIN = 256
_SCAN_ELEMENTS = 1 << 22


class Jang(Mlx):
    """vMLX computes in the dtype of the tensors, so floats keep theirs: activations may overflow float16."""

    name = "jang"
    takes_options = frozenset({"hadamard"})
    packs_ternary = True
    writes_drafter = False

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        if reason := why_not_vmlx(self):
            raise self.refuse(reason, "Use --to mlx")
        if self.scale_dtype.itemsize > torch.float16.itemsize:
            self.scale_dtype = torch.float16  # MLX still computes in float32, from the first norm on
        self._may_be_ternary = False
        self._sees = self.graph.is_multimodal and inventory.has_towers
        self.shifts_norms = not self._sees  # vMLX's vision-language path always adds the 1 itself
        self.bit_widths = (1, *Mlx.bit_widths) if self._sees else Mlx.bit_widths
        if options.hadamard is not None and options.hadamard not in jang.HADAMARD_BLOCKS:
            raise BitwrightError(f"--hadamard takes a block size: one of {', '.join(map(str, jang.HADAMARD_BLOCKS))}.")
        #: The weights that are stored rotated, if they are quantized.
        self.rotated = {name for name, weight in inventory.weights.items() if self._can_rotate(weight)}
        if options.hadamard and not self._sees:
            raise self.refuse(f"it would be rotated, and {_VISION_PATH}", "Drop --hadamard")
        if options.hadamard and not self.rotated:
            raise self.refuse(f"{options.hadamard} divides the width of none of its matrices", "Drop --hadamard")

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> None:
        """Give a float32 model bfloat16 scales if its embedding, which has their dtype, might overflow float16."""
        super().check_source(weights, tokenizer)
        quantized = self.inventory.config.get("quantization") or self.inventory.config.get("quantization_config")
        if self.activation_dtype == torch.float32 and self.scale_dtype == torch.float16 and not quantized:
            table = self.inventory.filling[self.graph.embedding][0]
            peak = max(float(weights.load(table, rows).abs().max()) for rows in table.runs(_SCAN_ELEMENTS))
            if peak * _EMBEDDING_GAIN > torch.finfo(torch.float16).max:
                self.scale_dtype = torch.bfloat16

    def validate_request(self, schemes: Collection[Scheme]) -> None:
        self._may_be_ternary = TERNARY in schemes or (self._sees and self.options.low_bits)

    @property
    def activation_dtype(self) -> torch.dtype:
        usual = super().activation_dtype
        return torch.promote_types(usual, _TERNARY_SCALES) if self._may_be_ternary else usual

    def runtime_memory(self) -> RuntimeMemory:
        """Describe vMLX's cache. It is MLX's, but vMLX quantizes only stored prefixes and never the cache in use."""
        mlx = super().runtime_memory()
        command = "vmlx serve . --max-prompt-tokens {context} --prefill-step-size {batch} --disable-prefix-cache"
        return replace(mlx, name=VMLX, command=command, precisions=mlx.precisions[:1])

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        return {}

    def requirements(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        return {VMLX: vmlx_requirement(schemes)}

    def _can_rotate(self, weight: Weight) -> bool:
        block, tied = self.options.hadamard, self.inventory.tied and weight.role is Role.EMBEDDING
        return bool(block and weight.quantizable and not (weight.stacked or tied or weight.shape[-1] % block))

    def rotates(self, weight: Weight) -> bool:
        return weight.name in self.rotated

    def adopt_rotation(self, names: set[str], block: int) -> None:
        if not self._sees:
            raise self.refuse(f"its weights are rotated, and {_VISION_PATH}", "Use --to float")
        self.options, self.rotated = self.options.model_copy(update={"hadamard": block}), names

    def schemes(self, weight: Weight) -> list[Scheme]:
        legal = [scheme for scheme in super().schemes(weight) if not scheme.name]
        packs = legal and self._sees and not weight.stacked and weight.shape[-1] % TERNARY.group == 0
        return [*legal, TERNARY] if packs else legal

    def candidates(self, weight: Weight) -> list[Scheme]:
        """vMLX widens 1-bit and ternary as it loads them, so they save only disk."""
        return [s for s in self.schemes(weight) if self.options.low_bits or (s.bits > 1 and s != TERNARY)]

    def why_not(self, scheme: Scheme) -> str | None:
        return _VISION_PATH if not self._sees and (scheme == TERNARY or scheme.bits == 1) else super().why_not(scheme)

    @property
    def needs_head(self) -> bool:
        return super().needs_head or self.graph.model_type in NEED_HEAD_IN_EVERY_FILE

    def writer(self, folder: Path) -> Writer:
        if self.graph.model_type in NEED_HEAD_IN_EVERY_FILE:
            return ShardWriter(folder, self.metadata, shard_bytes=sys.maxsize)
        return super().writer(folder)

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return 4 * weight.shape[-1] if self.rotates(weight) else 0

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        if scheme == TERNARY:
            return Ternary(scheme.bits, scheme.group, _TERNARY_SCALES)
        return super().codec(weight, scheme)

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis | None:
        block = self.options.hadamard
        return Basis(random_signs(weight.shape[-1]), hadamard(block)) if block and weight.name in self.rotated else None

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        return super().pack(weight, scheme, parts | ({"signs": basis.s} if basis else {}), basis, expert)

    def entry(self, scheme: Scheme) -> dict[str, Any]:
        return super().entry(scheme) | ({"storage_bits": 1} if scheme.bits == 1 else {})

    def describe(self, contents: Contents) -> None:
        config, manifest = self.config(contents), self._manifest(contents)
        if not manifest:
            raise BitwrightError("A JANG bundle needs at least one quantized tensor. Ask for a smaller size.")
        del config["quantization_config"]
        default = config["quantization"]
        default["bits"] = max(2, default["bits"])
        default.pop("storage_bits", None)
        contract = self._contract(manifest)
        # vMLX casts Qwen 3.5's activations to float16 if config.json has the contract. jang_config.json is enough.
        if self.graph.model_type != "qwen3_5" or self.activation_dtype == torch.float16:
            config |= contract
        if self.shifts_norms and is_shifted_norm(self.graph.model_type, "model.norm"):
            config["jang_norms_pre_shifted"] = True
        write_json(contents.folder / CONFIG, config)
        classes, floats = self._size_report(contents)
        ternary, total = any("storage" in entry for entry in manifest.values()), classes.total()
        if ternary and self.inventory.dtype == "BF16":
            contents.notices.append(
                "Ternary's scales are in float16 and the rest in bfloat16, so vMLX computes in float32."
            )
        files = sum(file.stat().st_size for file in contents.folder.glob("*.safetensors"))
        parameters = sum(weight.parameters * self.copies(weight) for weight in self.inventory.weights.values())
        described = {
            "format": "jang",
            "format_version": "2.0",
            "weight_format": "affine",
            "quantization": {
                "method": jang.TRUSTED_METHODS[-1 if ternary else 0],
                "bits": default["bits"],
                "block_size": default["group_size"],
                "group_size": default["group_size"],
                "mode": "affine",
                "quantization_backend": "bitwright",
                "bit_widths_used": sorted({entry["bits"] for entry in manifest.values()}),
                "effective_bits_per_parameter": round(8 * total / parameters, 4),
                "passthrough_parameter_count": floats,
                "tensor_quantization_manifest_schema": 2,
                "tensor_quantization_manifest_count": len(manifest),
                "tensor_quantization_manifest": manifest,
            },
            **contract,
            "source_model": {
                "name": contents.source,
                "dtype": str(TORCH_DTYPES[self.inventory.dtype]).removeprefix("torch."),
            },
            "runtime": {
                "requires_hadamard_activation_transform": bool(contract),
                "requires_jang_ternary_packed_expansion": ternary,
                "requires_jang_affine1_expansion": any(entry["bits"] == 1 for entry in manifest.values()),
                "bundle_has_mtp": False,
                "mtp_layers": 0,
                "total_weight_bytes": files,
            },
            "size_report": {"bytes_by_class": dict(classes), "total_weight_bytes": total},
            **serving_hints(self.inventory, config, contents.folder),
        }
        write_json(contents.folder / jang.JANG_CONFIG, described)
        index, metadata = contents.folder / INDEX, {"format": "jang", "format_version": "2.0", "total_size": files}
        write_json(index, parse_json_object(read_bytes(index), str(index)) | {"metadata": metadata})

    def _manifest(self, contents: Contents) -> dict[str, dict[str, Any]]:
        manifest = {}
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            for module in self.modules(weight) if scheme != FLOAT else ():
                storage = (
                    {"storage": jang.TERNARY, "runtime_bits": 2} if scheme == TERNARY else {"storage_bits": scheme.bits}
                )
                height = weight.shape[0] * self.copies(weight) // len(self.modules(weight))
                scales_shape = [height, *weight.shape[1:-1], weight.shape[-1] // scheme.group]
                manifest[module] = self.entry(scheme) | storage | {"source_tensor": name, "scales_shape": scales_shape}
                if name in self.rotated:
                    direction = "inverse" if weight.role is Role.EMBEDDING else "forward"
                    rotation = {
                        "block_size": self.options.hadamard,
                        "direction": direction,
                        "signs_tensor": f"{module}.signs",
                    }
                    manifest[module]["hadamard"] = rotation
        return manifest

    def _contract(self, manifest: dict[str, dict[str, Any]]) -> dict[str, Any]:
        rotated = {module: entry["hadamard"]["direction"] for module, entry in manifest.items() if "hadamard" in entry}
        lists = {
            f"{way}_modules": [module for module in rotated if rotated[module] == way] for way in ("forward", "inverse")
        }
        terms = {"contract": jang.CONTRACT, "block_size": self.options.hadamard, **jang.CONTRACT_TERMS, **lists}
        return {"hadamard": terms | {"gdn_v_grouped": True}} if rotated else {}

    def _size_report(self, contents: Contents) -> tuple[Counter[str], int]:
        """The bytes of each class, and the parameters in float."""
        classes: Counter[str] = Counter()
        floats = 0
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            tower, nbytes = "vision" if weight.role in TOWERS else "text", self.nbytes(weight, scheme)
            if scheme == FLOAT:
                bits = DTYPE_BITS[self.float_dtype(weight)]
                classes[f"{tower}_float{bits}"] += nbytes
                floats += 8 * nbytes // bits
            else:
                signs = self.extra_bytes(weight, scheme)
                classes += {f"{tower}_packed": nbytes - signs, f"{tower}_signs": signs}
        return classes, floats

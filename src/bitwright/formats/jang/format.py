"""JANG 2.0 bundles: MLX's tensors, with 1-bit, packed ternary and a Hadamard rotation besides."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Ternary
from bitwright.codecs.scheme import FLOAT, TERNARY, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Description, Format, Writer
from bitwright.formats.jang import schema as jang
from bitwright.formats.jang.hints import serving_hints
from bitwright.formats.memory import RuntimeMemory
from bitwright.formats.mlx.config import shares_indexers
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.mlx.names import is_shifted_norm
from bitwright.formats.options import Options
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis, hadamard_basis, random_signs
from bitwright.store.header import DTYPE_BITS
from bitwright.store.layout import CONFIG, INDEX
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import parse_json_object, read_bytes, write_json

VMLX = "vMLX"
RELEASE = "1.6.81"

#: The entry of each quantized module in jang_config.json.
Manifest = dict[str, dict[str, Any]]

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


_VISION_PATH = "vMLX does that only for vision-language models"
#: vMLX takes no other for packed ternary. Beside bfloat16 tensors, MLX then computes in float32.
_TERNARY_SCALES = torch.float16
#: More than any model multiplies its embedding by. Gemma's factor is the square root of its width.
_EMBEDDING_GAIN = 256
_SCAN_ELEMENTS = 1 << 22


class Jang(Mlx):
    """A JANG bundle. Floats keep their dtype, since vMLX computes in it and activations may overflow float16."""

    name = "jang"
    packs_ternary = True
    writes_drafter = False

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        if reason := why_not_vmlx(self):
            raise self.refuse(reason, "Use --to mlx")
        if self.scale_dtype.itemsize > torch.float16.itemsize:
            self.scale_dtype = torch.float16  # MLX still computes in float32, from the first norm on.
        #: Whether the request lets any weight be ternary. `for_schemes` decides that.
        self._may_be_ternary = False
        #: Whether vMLX loads it on its vision-language path, which alone has 1 bit, ternary and the rotation.
        self._is_vision_language = self.graph.is_multimodal and inventory.has_towers
        self.shifts_norms = not self._is_vision_language  # vMLX's vision-language path always adds the 1 itself.
        self.bit_widths = (1, *Mlx.bit_widths) if self._is_vision_language else Mlx.bit_widths
        if options.hadamard is not None and options.hadamard not in jang.HADAMARD_BLOCKS:
            raise BitwrightError(f"--hadamard takes a block size: one of {', '.join(map(str, jang.HADAMARD_BLOCKS))}.")
        #: The weights that are stored rotated, if they are quantized.
        self.rotated = frozenset(name for name, weight in inventory.weights.items() if self._can_rotate(weight))
        if options.hadamard and not self._is_vision_language:
            raise self.refuse(f"it would be rotated, and {_VISION_PATH}", "Drop --hadamard")
        if options.hadamard and not self.rotated:
            raise self.refuse(f"{options.hadamard} divides the width of none of its matrices", "Drop --hadamard")

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> tuple[Self, list[str]]:
        """Give a float32 model bfloat16 scales if its embedding, which has their dtype, might overflow float16."""
        checked, notices = super().check_source(weights, tokenizer)
        quantized = self.inventory.config.get("quantization") or self.inventory.config.get("quantization_config")
        if self.activation_dtype == torch.float32 and self.scale_dtype == torch.float16 and not quantized:
            table = self.inventory.filling[self.graph.embedding][0]
            peak = max(float(weights.load(table, rows).abs().max()) for rows in table.runs(_SCAN_ELEMENTS))
            if peak * _EMBEDDING_GAIN > torch.finfo(torch.float16).max:
                checked = checked.with_scale_dtype(torch.bfloat16)
        return checked, notices

    def for_schemes(self, schemes: Collection[Scheme]) -> Self:
        may_be_ternary = TERNARY in schemes or (self._is_vision_language and self.options.low_bits)
        return self._replace(_may_be_ternary=may_be_ternary)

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

    def requirements(self, schemes: Mapping[Weight, Scheme], *, is_split: bool = False) -> dict[str, str]:
        return {VMLX: vmlx_requirement(schemes)}

    def _can_rotate(self, weight: Weight) -> bool:
        """Say whether `--hadamard` applies to a weight. vMLX rotates neither stacked experts nor a tied embedding."""
        block = self.options.hadamard
        is_tied = self.inventory.tied and weight.role is Role.EMBEDDING
        if not block or not weight.quantizable or weight.stacked or is_tied:
            return False
        return weight.shape[-1] % block == 0

    def rotates(self, weight: Weight) -> bool:
        return weight.name in self.rotated

    def with_rotation(self, names: set[str], block: int) -> Self:
        if not self._is_vision_language:
            raise self.refuse(f"its weights are rotated, and {_VISION_PATH}", "Use --to float")
        return self._replace(options=self.options.model_copy(update={"hadamard": block}), rotated=frozenset(names))

    def schemes(self, weight: Weight) -> list[Scheme]:
        legal = [scheme for scheme in super().schemes(weight) if not scheme.name]
        takes_ternary = (
            legal and self._is_vision_language and not weight.stacked and weight.shape[-1] % TERNARY.group == 0
        )
        return [*legal, TERNARY] if takes_ternary else legal

    def candidates(self, weight: Weight) -> list[Scheme]:
        """List 1-bit and ternary only under `--low-bits`. vMLX widens them as it loads, so they save only disk."""
        legal = self.schemes(weight)
        if self.options.low_bits:
            return legal
        return [scheme for scheme in legal if scheme.bits > 1 and scheme != TERNARY]

    def why_not(self, scheme: Scheme) -> str | None:
        if not self._is_vision_language and (scheme == TERNARY or scheme.bits == 1):
            return _VISION_PATH
        return super().why_not(scheme)

    @property
    def needs_head(self) -> bool:
        return super().needs_head or self.graph.model_type in NEED_HEAD_IN_EVERY_FILE

    def writer(self, folder: Path) -> Writer:
        if self.graph.model_type in NEED_HEAD_IN_EVERY_FILE:
            return ShardWriter(folder, self.metadata, shard_bytes=sys.maxsize)
        return super().writer(folder)

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        """Return the bytes of a rotated weight's signs, which are a float32 for each column."""
        return 4 * weight.shape[-1] if self.rotates(weight) else 0

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        if scheme == TERNARY:
            return Ternary(scheme.bits, scheme.group, _TERNARY_SCALES)
        return super().codec(weight, scheme)

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis | None:
        block = self.options.hadamard
        return hadamard_basis(random_signs(weight.shape[-1]), block) if block and weight.name in self.rotated else None

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        if basis:
            parts = parts | {"signs": basis.s}
        return super().pack(weight, scheme, parts, basis, expert)

    def entry(self, scheme: Scheme) -> dict[str, Any]:
        entry = super().entry(scheme)
        if scheme.bits == 1:
            entry["storage_bits"] = 1
        return entry

    def describe(self, contents: Contents) -> Description:
        """Write config.json and jang_config.json, and mark the index as JANG's."""
        folder = contents.folder
        manifest = self._manifest(contents)
        if not manifest:
            raise BitwrightError("A JANG bundle needs at least one quantized tensor. Ask for a smaller size.")
        config = self._model_config(contents, manifest)
        write_json(folder / CONFIG, config)
        notices = []
        if _has_ternary(manifest) and self.inventory.dtype == "BF16":
            notices.append("Ternary's scales are in float16 and the rest in bfloat16, so vMLX computes in float32.")
        file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        write_json(folder / jang.JANG_CONFIG, self._jang_config(contents, config, manifest, file_bytes))
        index = parse_json_object(read_bytes(folder / INDEX), str(folder / INDEX))
        index["metadata"] = {"format": "jang", "format_version": "2.0", "total_size": file_bytes}
        write_json(folder / INDEX, index)
        return Description(notices)

    def _model_config(self, contents: Contents, manifest: Manifest) -> dict[str, Any]:
        """Return config.json, which is MLX's with the changes that vMLX needs."""
        config = self.config(contents)
        del config["quantization_config"]
        default = config["quantization"]
        default["bits"] = max(2, default["bits"])
        default.pop("storage_bits", None)
        # vMLX casts Qwen 3.5's activations to float16 if config.json has the contract. jang_config.json is enough.
        if self.graph.model_type != "qwen3_5" or self.activation_dtype == torch.float16:
            config |= self._contract(manifest)
        if self.shifts_norms and is_shifted_norm(self.graph.model_type, "model.norm"):
            config["jang_norms_pre_shifted"] = True
        return config

    def _jang_config(
        self, contents: Contents, config: dict[str, Any], manifest: Manifest, file_bytes: int
    ) -> dict[str, Any]:
        """Return jang_config.json, for a bundle with this config.json whose shards have `file_bytes` in all."""
        default = config["quantization"]
        contract = self._contract(manifest)
        has_ternary = _has_ternary(manifest)
        bytes_by_class, float_parameters = self._size_report(contents)
        tensor_bytes = bytes_by_class.total()
        parameters = sum(weight.parameters * self.copies(weight) for weight in self.inventory.weights.values())
        return {
            "format": "jang",
            "format_version": "2.0",
            "weight_format": "affine",
            "quantization": {
                "method": jang.TRUSTED_METHODS[-1 if has_ternary else 0],
                "bits": default["bits"],
                "block_size": default["group_size"],
                "group_size": default["group_size"],
                "mode": "affine",
                "quantization_backend": "bitwright",
                "bit_widths_used": sorted({entry["bits"] for entry in manifest.values()}),
                "effective_bits_per_parameter": round(8 * tensor_bytes / parameters, 4),
                "passthrough_parameter_count": float_parameters,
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
                "requires_jang_ternary_packed_expansion": has_ternary,
                "requires_jang_affine1_expansion": any(entry["bits"] == 1 for entry in manifest.values()),
                "bundle_has_mtp": False,
                "mtp_layers": 0,
                "total_weight_bytes": file_bytes,
            },
            "size_report": {"bytes_by_class": dict(bytes_by_class), "total_weight_bytes": tensor_bytes},
            **serving_hints(self.inventory, config, contents.folder),
        }

    def _manifest(self, contents: Contents) -> Manifest:
        manifest = {}
        for name, (scheme,) in contents.schemes.items():
            if scheme != FLOAT:
                weight = self.inventory.weights[name]
                for module in self.modules(weight):
                    manifest[module] = self._manifest_entry(weight, scheme, module)
        return manifest

    def _manifest_entry(self, weight: Weight, scheme: Scheme, module: str) -> dict[str, Any]:
        entry = self.entry(scheme)
        if scheme == TERNARY:
            entry["storage"] = jang.TERNARY
            entry["runtime_bits"] = 2
        else:
            entry["storage_bits"] = scheme.bits
        entry["source_tensor"] = weight.name
        height = weight.shape[0] * self.copies(weight) // len(self.modules(weight))
        entry["scales_shape"] = [height, *weight.shape[1:-1], weight.shape[-1] // scheme.group]
        if self.rotates(weight):
            entry["hadamard"] = {
                "block_size": self.options.hadamard,
                "direction": "inverse" if weight.role is Role.EMBEDDING else "forward",
                "signs_tensor": f"{module}.signs",
            }
        return entry

    def _contract(self, manifest: Manifest) -> dict[str, Any]:
        """Return the `hadamard` key that declares the rotation, or nothing if no module is rotated."""
        directions = {
            module: entry["hadamard"]["direction"] for module, entry in manifest.items() if "hadamard" in entry
        }
        if not directions:
            return {}
        contract = {
            "contract": jang.CONTRACT,
            "block_size": self.options.hadamard,
            **jang.CONTRACT_TERMS,
            "forward_modules": [module for module, direction in directions.items() if direction == "forward"],
            "inverse_modules": [module for module, direction in directions.items() if direction == "inverse"],
            "gdn_v_grouped": True,
        }
        return {"hadamard": contract}

    def _size_report(self, contents: Contents) -> tuple[Counter[str], int]:
        """Return the bytes in each of JANG's classes of tensors, and the number of parameters in float."""
        classes: Counter[str] = Counter()
        floats = 0
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            tower = "vision" if weight.role in TOWERS else "text"
            nbytes = self.nbytes(weight, scheme)
            if scheme == FLOAT:
                bits = DTYPE_BITS[self.float_dtype(weight)]
                classes[f"{tower}_float{bits}"] += nbytes
                floats += 8 * nbytes // bits
            else:
                signs = self.extra_bytes(weight, scheme)
                classes += {f"{tower}_packed": nbytes - signs, f"{tower}_signs": signs}
        return classes, floats


def _has_ternary(manifest: Manifest) -> bool:
    return any("storage" in entry for entry in manifest.values())

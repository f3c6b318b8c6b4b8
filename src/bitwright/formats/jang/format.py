"""JANG 2.0 bundles: MLX's tensors, with 1-bit, packed ternary and a Hadamard rotation besides."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Ternary
from bitwright.codecs.scheme import FLOAT, TERNARY, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.format import Contents, Writer
from bitwright.formats.jang import config as jang
from bitwright.formats.jang.hints import serving_hints
from bitwright.formats.jang.vmlx import NEED_HEAD_IN_EVERY_FILE, VMLX, vmlx_requirement, why_not_vmlx
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.mlx.layout import is_shifted_norm
from bitwright.formats.options import Options
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS, Role
from bitwright.model.tokenizer import Tokenizer
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.store.header import DTYPE_BITS
from bitwright.store.layout import CONFIG, INDEX
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.textfiles import parse_json_object, read_bytes, write_json

_VISION_PATH = "vMLX does that only for vision-language models"
#: vMLX takes no other for packed ternary. Beside bfloat16 tensors, MLX then computes in float32.
_TERNARY_SCALES = torch.float16
#: More than any model multiplies its embedding by. Gemma's factor is the square root of its width.
_EMBEDDING_GAIN = 256
_SCAN_ELEMENTS = 1 << 22


class Jang(Mlx):
    """vMLX computes in the dtype of the tensors, so floats keep theirs: activations may overflow float16."""

    name = "jang"
    packs_ternary = True
    writes_drafter = False

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        if reason := why_not_vmlx(self):
            raise self.refuse(reason, "Use --to mlx")
        if self.scale_dtype.itemsize > torch.float16.itemsize:
            self.scale_dtype = torch.float16  # MLX still computes in float32, from the first norm on
        self._may_be_ternary = False
        self._sees = self.graph.sees and inventory.has_towers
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

    def expect(self, schemes: Collection[Scheme]) -> None:
        self._may_be_ternary = TERNARY in schemes or (self._sees and self.options.low_bits)

    @property
    def activation_dtype(self) -> torch.dtype:
        usual = super().activation_dtype
        return torch.promote_types(usual, _TERNARY_SCALES) if self._may_be_ternary else usual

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

"""Cactus bundles: a file per tensor, with matrices as codebook indices in a rotated basis."""

import math
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Contents, Description, Format, Notice, Writer
from bitwright.formats.cactus.bundle import describe_bundle
from bitwright.formats.cactus.layout import DENSE_ROTATION, INT8_SCALES, INTERLEAVED, STOCK_GROUP, TensorFileLayout
from bitwright.formats.cactus.names import ADAPTERS, file_name
from bitwright.formats.cactus.tensor_file import CactusCodec, encode_cq, encode_file
from bitwright.formats.memory import RuntimeMemory, runtime_layers
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.store.header import FLOAT_DTYPES
from bitwright.store.tensors import raw_bytes

#: Input scales go as (activation size)^α / (weight size)^(1 − α), within this factor of 1.
ALPHA = 0.35
SCALE_RANGE = 16.0

_TABLES = (Role.EMBEDDING, Role.HEAD)
_INT8_MAX = 127


class Cactus(Format):
    """A Cactus bundle, less the graphs that only Cactus's own converter can build."""

    name = "cactus"
    bit_widths = (1, 2, 3, 4)
    group_sizes = (32, 64, 128, 256)
    default_group = STOCK_GROUP
    no_mtp = "multi-token-prediction block: Cactus's graphs never run it"
    splits_experts = True
    mixes_experts = True

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.scale_dtype = torch.float16
        if self.graph.model_type not in ADAPTERS:
            raise self.refuse(f"Cactus has graphs only for {', '.join(ADAPTERS)}", "Use --to mlx")
        if inventory.experts and self.graph.model_type != "lfm2_moe":
            text = "Cactus's own converter leaves Qwen's experts in FP16; its graphs may not take them as CQ."
            self._record_notices([Notice(text)])
        scaling = self.architecture.get_text_config().rope_parameters["rope_type"]
        if scaling != "default":
            text = (
                f"Cactus's config.txt cannot state {scaling} rotary scaling. Whether the graphs that `cactus convert` "
                "builds apply it has not been checked."
            )
            self._record_notices([Notice(text)])

    def schemes(self, weight: Weight) -> list[Scheme]:
        """List a weight's schemes. A table has one norm per row, and the engine multiplies by one only at 4 bits."""
        if weight.role not in _TABLES or self.why_not_quantizable(weight):
            return super().schemes(weight)
        looked_up = weight.role is Role.EMBEDDING and not self.inventory.tied
        return [Scheme(bits, weight.shape[1]) for bits in (self.bit_widths if looked_up else (4,))]

    def candidates(self, weight: Weight) -> list[Scheme]:
        """List the schemes of one group size: the largest up to Cactus's usual one, if there is any.

        Each group size has its own rotation, and so would need its own factor of the Hessian.
        """
        legal = self.schemes(weight)
        group = min((scheme.group for scheme in legal), key=lambda group: (group > STOCK_GROUP, -group), default=0)
        return [scheme for scheme in legal if scheme.group == group]

    def why_not_quantizable(self, weight: Weight) -> str | None:
        return "Cactus holds routers in FP16" if weight.role is Role.ROUTER else super().why_not_quantizable(weight)

    def float_dtype(self, weight: Weight) -> str:
        return "F16" if weight.dtype in FLOAT_DTYPES else weight.dtype

    def layout(self, weight: Weight, scheme: Scheme) -> TensorFileLayout:
        """Return the layout of the file that holds a weight, or each expert of a stack."""
        shape = weight.shape[-2:] if weight.stacked else weight.shape or (1,)
        if scheme == FLOAT and weight.name.endswith(".conv.conv.weight"):
            return TensorFileLayout("INT8", shape, shape[-1], INT8_SCALES)
        if scheme == FLOAT:
            return TensorFileLayout("FP16", shape if len(shape) <= 4 else (shape[0], math.prod(shape[1:])))
        is_table = weight.role in _TABLES
        flags = DENSE_ROTATION if is_table else 0
        if shape[0] % 4 == 0 and (scheme.bits == 4 or not is_table):
            flags |= INTERLEAVED
        return TensorFileLayout(f"CQ{scheme.bits}", shape, scheme.group, flags)

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        return weight.matrices * self.layout(weight, scheme).file_bytes

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return CactusCodec.of(self.layout(weight, scheme))

    def rotates(self, weight: Weight) -> bool:
        return True

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis:
        """Return input scales and a rotation: a dense one for a table, or else Hadamard's with random signs."""
        s = torch.ones(len(W), 1, W.shape[2]) if H is None else _input_scales(W, H)
        if weight.role in _TABLES:
            return Basis(s, _dense_rotation(scheme.group))
        return Basis(s, random_signs(scheme.group)[:, None] * hadamard(scheme.group))

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        assert basis
        return {file_name(self.graph, weight, expert): encode_cq(self.layout(weight, scheme), parts, basis)}

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        """Return the bytes of a float weight's file: in FP16, or in INT8 for a depthwise convolution."""
        layout = self.layout(weight, FLOAT)
        file = file_name(self.graph, weight, expert)
        if layout.precision == "FP16":
            return {file: encode_file(layout, [], values.half())}
        scales = (values.float().abs().amax(-1, keepdim=True) / _INT8_MAX).half()
        codes = (values.float() / scales.float()).nan_to_num(0.0).round().clamp(-_INT8_MAX, _INT8_MAX)
        return {file: encode_file(layout, [scales], codes.to(torch.int8))}

    def why_changed(self, weight: Weight) -> str | None:
        int8 = self.layout(weight, FLOAT).precision == "INT8"
        return "Cactus holds it in INT8" if int8 else super().why_changed(weight)

    def writer(self, folder: Path) -> Writer:
        return _Files(folder)

    def describe(self, contents: Contents) -> Description:
        describe_bundle(self, contents, self.layout)
        return Description()

    def runtime_memory(self) -> RuntimeMemory:
        layers = runtime_layers(self.inventory, windowed=(), expands_latent=True)
        advice = "Cactus sets up its own cache, which may be smaller: it is counted here in full."
        return RuntimeMemory("Cactus", None, layers, batches=(256,), advice=advice)

    def next_step(self, source: str, output: Path) -> str:
        return (
            "The engine also needs graphs, which only Cactus can build, on an ARM machine. There, run: "
            f"{shlex.join(['cactus', 'convert', source, str(output)])} (without --reconvert, which deletes these "
            "weights)."
        )


class _Files:
    """Writes each tensor, which holds the bytes of a whole file, to the file that it is named after."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        for name, pieces in tensors.items():
            with (self._folder / name).open("xb") as file:
                file.writelines(map(raw_bytes, pieces))

    def finish(self) -> None:
        pass


def _input_scales(W: Tensor, H: Tensor) -> Tensor:
    """Return the scales s [matrices, 1, columns] for W [matrices, rows, columns] and its Hessians H.

    s_j ∝ (√H_jj)^α / ‖W[:, j]‖^(1 − α), with a geometric mean of 1 before it is clamped and rounded to float16.
    """

    def floored_log(sizes: Tensor) -> Tensor:
        return sizes.clamp_min(1e-3 * sizes.mean() + 1e-30).log()

    log_weights = floored_log(torch.linalg.vector_norm(W, dim=1, dtype=torch.float32).cpu())
    log_activations = floored_log(H.diagonal(0, 1, 2).sqrt().cpu())
    log_s = ALPHA * log_activations - (1 - ALPHA) * log_weights
    s = (log_s - log_s.mean(-1, keepdim=True)).exp()
    return s.clamp(1 / SCALE_RANGE, SCALE_RANGE).half().float()[:, None]


@lru_cache(maxsize=1)
def _dense_rotation(size: int) -> Tensor:
    """Return a random orthogonal matrix [size, size], rounded to the float16 in which it is stored."""
    random = torch.randn(size, size, generator=torch.Generator().manual_seed(size))
    rotation: Tensor = torch.linalg.qr(random).Q
    return rotation.half().float().contiguous()

"""MLX's affine and MXFP4 formats, as mlx-lm and mlx-vlm load them."""

from collections import Counter
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Mxfp4, Scalar
from bitwright.codecs.scheme import FLOAT, MXFP4, TERNARY, Scheme
from bitwright.formats.format import Contents, Format
from bitwright.formats.mlx.config import mlx_config
from bitwright.formats.mlx.layout import is_shifted_norm, mlx_name, to_mlx
from bitwright.formats.options import Options
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role
from bitwright.model.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.textfiles import write_json

_BARE_ROUTERS = ("deepseek_v3", "glm4_moe", "glm_moe_dsa")


class Mlx(Format):
    """Scales are in the model's own dtype: any other makes MLX promote every activation to float32."""

    name = "mlx"
    bit_widths: tuple[int, ...] = (2, 3, 4, 5, 6, 8)
    default_group = 64
    metadata: ClassVar[dict[str, str]] = {"format": "mlx"}
    no_mtp = "multi-token-prediction block: MLX's loaders never run it, and drop it or refuse the file"
    other_scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.float32)
    #: Whether zero-centred norms are stored with their 1 added.
    shifts_norms = True

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self._config = mlx_config(self)

    def obstacle(self, weight: Weight) -> str | None:
        if weight.part == "kv_b_proj":
            return "MLX holds it as two halves, one of them transposed, and would round it again"
        if weight.role is Role.ROUTER and self.graph.model_type in _BARE_ROUTERS:
            return "MLX cannot quantize this family's routers"
        return super().obstacle(weight)

    def schemes(self, weight: Weight) -> list[Scheme]:
        affine = super().schemes(weight)
        return [*affine, MXFP4] if affine else []

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        return super().nbytes(weight, scheme) * len(self.modules(weight))

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return Mxfp4() if scheme == MXFP4 else Scalar(scheme.bits, scheme.group, self.scale_dtype)

    def modules(self, weight: Weight) -> list[str]:
        """mlx-vlm's Gemma has no tied head, so there the table is stored twice."""
        twice = self.graph.model_type == "gemma3" and self.inventory.tied and weight.name == self.graph.embedding
        names = (weight.name, self.graph.head) if twice else (weight.name,)
        return [mlx_name(self.graph.model_type, name).removesuffix(".weight") for name in names]

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        codes = parts.pop("codes")
        leaves = {"weight": codes if scheme == TERNARY else codes.view(torch.uint32), **parts}
        return {f"{module}.{leaf}": tensor for module in self.modules(weight) for leaf, tensor in leaves.items()}

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        if self.shifts_norms and is_shifted_norm(self.graph.model_type, weight.name):
            values = values.float() + 1
        values = values.to(TORCH_DTYPES[self.float_dtype(weight)])
        copies = {f"{module}.weight": values for module in self.modules(weight)[1:]}
        return to_mlx(self.inventory, weight, values) | copies

    def config(self, contents: Contents) -> dict[str, Any]:
        parameters: Counter[Scheme] = Counter()
        modules: dict[str, Any] = {}
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            if scheme != FLOAT:
                parameters[scheme] += weight.parameters
                modules |= dict.fromkeys(self.modules(weight), self.entry(scheme))
            elif len(weight.shape) > 1:
                stored = contents.outcomes[name][0].stored_as
                modules |= {name.removesuffix(".weight"): False for name in stored if name.endswith(".weight")}
        if not parameters:
            return self._config
        block = self.entry(parameters.most_common(1)[0][0]) | modules
        return self._config | {"quantization": block, "quantization_config": block}

    def entry(self, scheme: Scheme) -> dict[str, Any]:
        return {"group_size": scheme.group, "bits": scheme.bits, "mode": "mxfp4" if scheme == MXFP4 else "affine"}

    def describe(self, contents: Contents) -> None:
        write_json(contents.folder / CONFIG, self.config(contents))

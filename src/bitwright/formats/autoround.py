"""AutoRound's `auto_round:auto_gptq` packing."""

import re
from typing import Any

import torch

from bitwright.codecs.codec import Tensors
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents
from bitwright.formats.options import Options
from bitwright.formats.served import Served
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS, Role
from bitwright.model.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_IN_FLOAT = {"bits": 16, "data_type": "float"}


class AutoRound(Served):
    name = "autoround"

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.scale_dtype = torch.float16

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return weight.parameters // scheme.group * scheme.bits // 8

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        module, scales = self.module(weight, expert), parts["scales"].T
        zeros = torch.full(scales.shape, (1 << (scheme.bits - 1)) - 1, dtype=torch.uint8)  # stored less one
        return {
            f"{module}.qweight": parts["codes"].view(torch.int32).T,
            f"{module}.qzeros": pack_bits(zeros, scheme.bits).view(torch.int32),
            f"{module}.scales": scales,
        }

    def describe(self, contents: Contents) -> None:
        config, default = self.base_config(), self.commonest(contents)
        if default:
            config["quantization_config"] = block = {
                "quant_method": "auto-round",
                "packing_format": "auto_round:auto_gptq",
                **_entry(default),
                "block_name_to_quantize": self.graph.blocks,
                "extra_config": self._exceptions(contents, default),
            }
            write_json(contents.folder / "quantization_config.json", block)
        write_json(contents.folder / CONFIG, config)

    def _exceptions(self, contents: Contents, default: Scheme) -> dict[str, Any]:
        """Any key that is not a linear's name is searched for as a regex, so `mlp.gate` would catch `gate_proj`."""
        extra: dict[str, Any] = dict.fromkeys(self.mtp_patterns(), _IN_FLOAT)
        for weight, module, scheme in self.linears(contents):
            if weight.role is Role.ROUTER:
                extra[f"^{re.escape(module)}$".replace(rf"\.{weight.layer}\.", r"\.\d+\.")] = _IN_FLOAT
            elif scheme != (FLOAT if weight.role in (*TOWERS, Role.HEAD) else default):
                extra[module] = _IN_FLOAT if scheme == FLOAT else _entry(scheme)
        return extra


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group, "sym": True, "data_type": "int"}

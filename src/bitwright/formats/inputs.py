"""The rounding of activations and of the cache that a checkpoint declares, with its stored scales."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.errors import BitwrightError
from bitwright.formats.survey import Stored, Survey
from bitwright.store.tensors import StoredTensors

_CACHE_SCALE = re.compile(r"(.+?)(?:\.(?:[kv]_proj|qkv_proj|attn))?\.(k|v|kv)_scale")


@dataclass(frozen=True)
class _Asymmetric(Activations):
    """INT8 with a zero point: a stored one, or the one that each token's range gives."""

    zero: Tensor | None = field(default=None, compare=False)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale is None:
            low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
            scale = ((high - low) / 255).clamp_min(torch.finfo(x.dtype).tiny)
            zero = (-128 - low / scale).round()
        else:
            scale, zero = self.scale.to(x), x.new_zeros(()) if self.zero is None else self.zero.to(x)
        return ((x / scale + zero).round().clamp(-128, 127) - zero) * scale


def read_inputs(weight: Stored, stored: StoredTensors) -> Activations:
    assert weight.inputs
    (values, scales, group, symmetric), scale = weight.inputs, None
    if values not in ("e2m1", "e4m3", "int8"):
        raise BitwrightError(f"The inputs of {weight.name} are rounded to {values}, which Bitwright cannot reproduce.")
    if weight.inputs.is_calibrated:
        if not (name := weight.input_scale):
            raise BitwrightError(f"{weight.name} lacks the scale of its inputs. Fetch or export the model again.")
        scale = stored.load(name).float()
        scale = scale.view(weight.shape[0] if len(weight.shape) == 3 and scale.numel() > 1 else 1, -1).amax(1)
        scale = 1 / scale if scales == "nvfp4" and "global" not in name else scale  # ModelOpt's multiplies
    if symmetric:
        return Activations(values, scales, group, scale)  # type: ignore[arg-type]
    zero = next((stored.load(name) for name in weight.tensors if name.endswith(".input_zero_point")), None)
    return _Asymmetric("int8", scales, group, scale, zero)


def read_cache_scales(survey: Survey) -> dict[str, tuple[Tensor, Tensor]]:
    """An attention that stores none has scales of 1, as in vLLM."""
    if not (survey.declaration and survey.declaration.fp8_cache):
        return {}
    stored, one = StoredTensors(survey.checkpoint), torch.ones(1)
    found: dict[str, dict[str, Tensor]] = {module: {} for module in survey.attentions}
    for name in stored.tensors:
        if match := _CACHE_SCALE.fullmatch(name):
            module = next((own for own in (name.rpartition(".")[0], f"{match[1]}.attn") if own in found), match[1])
            scale = stored.load(name).float()
            found.setdefault(module, {}).update(dict.fromkeys(match[2], scale.view(1) if scale.numel() == 1 else scale))
    return {module: (own.get("k", one), own.get("v", one)) for module, own in found.items()}

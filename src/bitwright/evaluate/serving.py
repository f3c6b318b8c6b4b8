"""Make a model round its activations and its cache as the runtime of its checkpoint would."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from bitwright.codecs.activations import FP8_CACHE, Activations
from bitwright.formats.artifact import Artifact
from bitwright.model.blocks import BlockModel
from bitwright.model.experts import Tap
from bitwright.model.taps import CacheTaps, tapped


def round_as_served(model: BlockModel, artifact: Artifact, *, cache: bool = True) -> None:
    """From now on. An expert's gate and up read one tensor, which is rounded as its gate has it."""
    inputs, caches, scales = dict[str, Tap](), dict[str, CacheTaps](), artifact.cache_scales() if cache else {}
    for weight in (own[0] for own in model.inventory.filling.values()):
        stated = [found() for name in weight.sources if (found := artifact.entries[name].inputs)]
        if len(stated) == len(weight.sources) and weight.fills[0] in model.graph.used | {model.graph.head}:
            inputs |= dict.fromkeys(weight.fills, partial(_rounded, stated))
        attention = weight.sources[0].rsplit(".", 2)[0]
        if weight.quantizable and attention in scales:
            keys, values = (replace(FP8_CACHE, scale=scale) for scale in scales.pop(attention))
            caches[weight.fills[0]] = keys, values
    tapped(model, inputs, caches)


def _rounded(stated: Sequence[Activations], x: Tensor, expert: int | None) -> Tensor:
    rounding = stated[expert or 0] if len(stated) > 1 else stated[0]
    if expert is not None and rounding.scale is not None and rounding.scale.numel() > 1:
        rounding = replace(rounding, scale=rounding.scale[expert].flatten()[:1])
    return rounding(x)

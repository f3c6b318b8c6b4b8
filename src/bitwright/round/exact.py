"""Weights that a format can hold as they are, so that they are repacked and not rounded again."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import compress
from typing import cast

import torch
from torch import Tensor

from bitwright.allocate.pins import Pin
from bitwright.allocate.units import Unit
from bitwright.codecs.activations import Activations
from bitwright.codecs.scalar import Scalar, as_ternary
from bitwright.codecs.scheme import FLOAT, TERNARY, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.read.lazy import LazyTensor
from bitwright.formats.read.model import Artifact
from bitwright.measure.metrics import expert_runs
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter
from bitwright.solver.basis import Basis
from bitwright.solver.grid import QuantizedTensor

LOSSLESS = "repacked without loss"

_SAMPLE_ELEMENTS = 1 << 13
_CONCURRENT_LOOKS = 4
#: Every grid that a codec can recover is part of this one, so it rules them all out at once.
_ANY_GRID = Scalar(8, 32, torch.float32)
_TWO_BITS = Scheme(TERNARY.bits, TERNARY.group)


def entries_of(weights: Weights, weight: Weight) -> list[LazyTensor]:
    return [cast(Artifact, weights.source).entries[name] for name in weight.sources]


def stored_scheme(weights: Weights, weight: Weight) -> Scheme | None:
    """The one scheme of all a weight's stored tensors. None if they differ, or can only be decoded."""
    schemes = {entry.scheme for entry in entries_of(weights, weight)}
    return schemes.pop() if len(schemes) == 1 and (FLOAT in schemes or not weight.transposed) else None


def exact_form(
    weights: Weights, target: Format, weight: Weight, experts: slice, scheme: Scheme
) -> tuple[QuantizedTensor, Basis | None] | None:
    """A run of a weight's matrices under `scheme` without loss, if that is possible."""
    stored, part = stored_scheme(weights, weight), experts if weight.stacked else slice(None)
    basis, rounded = entries_of(weights, weight)[0].basis, None
    if stored == (_TWO_BITS if scheme == TERNARY else scheme):
        rounded = _gather(weights, weight, part)
    elif stored == FLOAT and scheme in (TERNARY, _TWO_BITS) and not target.rotates(weight):
        rounded = as_ternary(weights.load(weight, part))
    if rounded is None or not target.codec(weight, scheme).holds(rounded) or bool(basis) != target.rotates(weight):
        return None
    return rounded if weight.stacked else rounded[None], basis() if basis else None


def stored_input_scale(weights: Weights, weight: Weight, expert: int | None, rounding: Activations) -> Tensor | None:
    """The scale [1] that the source has for a matrix's inputs, if it rounds them likewise."""
    entries = entries_of(weights, weight)
    stated = entries[expert or 0 if len(entries) > 1 else 0].inputs
    if not stated or (theirs := stated()) != rounding or theirs.scale is None:
        return None
    return theirs.scale[expert or 0 if theirs.scale.numel() > 1 else ...].flatten()[:1].float()


def stored_cache_scales(weights: Weights, weight: Weight) -> Tensor | None:
    """The scales [2] that the source has for the keys and values beside a weight."""
    found = cast(Artifact, weights.source).cache_scales().get(weight.sources[0].rsplit(".", 2)[0])
    return None if found is None else torch.stack([own.max() for own in found])


def keeps_values(weights: Weights, target: Format, weight: Weight, scheme: Scheme) -> bool:
    """Whether a linear is likely to lose nothing under `scheme`."""
    if scheme in (FLOAT, stored_scheme(weights, weight)):
        return True
    return target.codec(weight, scheme).recover(weights.load(weight, slice(0, 1))) is not None


def exact_scheme(weights: Weights, target: Format, weight: Weight) -> Scheme | None:
    """The smallest of the format's schemes that holds all of a weight without loss."""
    stored, legal = stored_scheme(weights, weight), target.schemes(weight)
    for scheme in (TERNARY, _TWO_BITS) if stored in (FLOAT, _TWO_BITS) else (stored,):
        runs = expert_runs(weight, weights.backend.batches.elements)
        if scheme and scheme in legal and all(exact_form(weights, target, weight, run, scheme) for run in runs):
            return scheme
    return None


def already_ternary(remote_weights: Weights, whole: Callable[[], Weights], target: Format) -> dict[str, Pin]:
    """One row rules out almost every matrix, so an ordinary model costs next to nothing, and is not downloaded."""
    weights = (w for w in remote_weights.inventory.weights.values() if w.quantizable and _TWO_BITS in target.schemes(w))
    possible, found = [weight for weight in weights if stored_scheme(remote_weights, weight) == FLOAT], {}
    with ThreadPoolExecutor(_CONCURRENT_LOOKS) as pool:
        looks = list(pool.map(lambda weight: bool(as_ternary(remote_weights.load(weight, slice(0, 1)))), possible))
    for weight in compress(possible, looks):
        if (scheme := exact_scheme(whole(), target, weight)) and whole().load(weight).any():
            found[weight.name] = Pin(scheme, f"already ternary: {LOSSLESS}")
    return found


def find_grids(weights: Weights, target: Format, units: list[Unit]) -> list[Unit]:
    """Each unit with the schemes whose grid it is on, as far as its first, middle and last rows show."""

    def sample(weight: Weight, place: float) -> torch.Tensor:
        runs = weight.runs(_SAMPLE_ELEMENTS)
        rows = weights.load(weight, runs[round(place * (len(runs) - 1))])
        return (rows[0] if weight.stacked else rows)[: -(-_SAMPLE_ELEMENTS // weight.shape[-1])]

    @cache
    def grids(weight: Weight, legal: tuple[Scheme, ...]) -> set[Scheme]:
        if not legal or target.rotates(weight) or not _ANY_GRID.recover(middle := sample(weight, 0.5)):
            return set()
        rows = torch.cat([middle, sample(weight, 0), sample(weight, 1)])
        return {scheme for scheme in legal if target.codec(weight, scheme).recover(rows)}

    return [
        unit if unit.exact else unit.on_grids(set.intersection(*(grids(w, unit.legal) for w in unit.weights)))
        for unit in units
    ]


def check_repacked(source: Weights, output: Weights, names: list[str], reporter: Reporter) -> None:
    """Read back what was to be repacked without loss, and compare every value."""
    with reporter.stage("Checking the repacked weights", len(names)) as advance:
        for name in names:
            ours, theirs = output.inventory.weights[name], source.inventory.weights[name]
            runs = ours.runs(1 << 26)
            if not all(output.load(ours, run).float().equal(source.load(theirs, run).float()) for run in runs):
                raise BitwrightError(f"{name} reads back with other values than it was written with. Check the disk.")
            advance(1)


def _gather(weights: Weights, weight: Weight, part: slice) -> QuantizedTensor:
    entries = cast(Artifact, weights.source).entries

    @cache
    def read(name: str, start: int | None, stop: int | None) -> QuantizedTensor:
        rounded = entries[name].rounded
        assert rounded
        found.append(rounded(slice(start, stop)))
        return found[-1]

    def field(name: str) -> torch.Tensor:
        return weights.gather(weight, part, lambda stored, run: getattr(read(stored, run.start, run.stop), name))

    found: list[QuantizedTensor] = []
    lines = field("codes"), field("scales"), field("biases")
    return QuantizedTensor(*lines, found[0].levels, None if found[0].outer is None else field("outer"))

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
from bitwright.measure.hessians import expert_ranges
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter
from bitwright.solver.basis import Basis
from bitwright.solver.grid import QuantizedTensor

LOSSLESS = "repacked without loss"

_SAMPLE_ELEMENTS = 1 << 13
_CHECKED_ELEMENTS = 1 << 26
_CONCURRENT_READS = 4
#: Every grid that a codec can recover is part of this one, so it rules them all out at once.
_ANY_GRID = Scalar(8, 32, torch.float32)
#: Ternary weights are stored as this scheme, with one level unused.
_TWO_BITS = Scheme(TERNARY.bits, TERNARY.group)


def entries_of(weights: Weights, weight: Weight) -> list[LazyTensor]:
    """Return the stored tensors that make up a weight."""
    entries = [_artifact(weights).entries[name] for name in weight.sources]
    if weights.changes(weight):  # Its stored codes no longer stand for its values.
        return [LazyTensor(entry.info, entry.origins, entry.load) for entry in entries]
    return entries


def stored_scheme(weights: Weights, weight: Weight) -> Scheme | None:
    """Return the one scheme of all a weight's stored tensors, or None if they differ or can only be decoded."""
    schemes = {entry.scheme for entry in entries_of(weights, weight)}
    if len(schemes) != 1:
        return None
    scheme = schemes.pop()
    # The groups of a transposed matrix run along the wrong axis.
    return scheme if scheme == FLOAT or not weight.transposed else None


def exact_form(
    weights: Weights, target: Format, weight: Weight, experts: slice, scheme: Scheme
) -> tuple[QuantizedTensor, Basis | None] | None:
    """Return the codes and the basis that hold a range of a weight's matrices under `scheme` without loss, if any."""
    stored = stored_scheme(weights, weight)
    part = experts if weight.stacked else slice(None)
    load_basis = entries_of(weights, weight)[0].basis
    quantized = None
    if stored == (_TWO_BITS if scheme == TERNARY else scheme):
        quantized = _stored_codes(weights, weight, part)
    elif stored == FLOAT and scheme in (TERNARY, _TWO_BITS) and not target.rotates(weight):
        quantized = as_ternary(weights.load(weight, part))
    if quantized is None or not target.codec(weight, scheme).holds(quantized):
        return None
    if bool(load_basis) != target.rotates(weight):
        return None
    basis = load_basis() if load_basis else None
    return (quantized if weight.stacked else quantized[None]), basis


def exact_scheme(weights: Weights, target: Format, weight: Weight) -> Scheme | None:
    """Return the smallest of the format's schemes that holds all of a weight without loss, if there is one."""
    stored = stored_scheme(weights, weight)
    legal = target.schemes(weight)
    candidates = (TERNARY, _TWO_BITS) if stored in (FLOAT, _TWO_BITS) else (stored,)
    ranges = expert_ranges(weight, weights.backend.batches.elements)
    for scheme in candidates:
        if scheme and scheme in legal and all(exact_form(weights, target, weight, part, scheme) for part in ranges):
            return scheme
    return None


def stored_input_scale(weights: Weights, weight: Weight, expert: int | None, rounding: Activations) -> Tensor | None:
    """Return the scale [1] that the source has for a matrix's inputs, if it rounds them in the same way."""
    entries = entries_of(weights, weight)
    index = expert or 0
    # Experts are stored either one by one, or as a stack with one scale each or one for all.
    load_rounding = entries[index if len(entries) > 1 else 0].inputs
    if not load_rounding:
        return None
    stored = load_rounding()
    if stored != rounding or stored.scale is None:
        return None
    scale = stored.scale[index] if stored.scale.numel() > 1 else stored.scale
    return scale.flatten()[:1].float()


def stored_cache_scales(weights: Weights, weight: Weight) -> Tensor | None:
    """Return the scales [2] that the source has for the keys and values beside a weight, if it has any."""
    attention = weight.sources[0].rsplit(".", 2)[0]
    scales = _artifact(weights).cache_scales().get(attention)
    return None if scales is None else torch.stack([scale.max() for scale in scales])


def keeps_values(weights: Weights, target: Format, weight: Weight, scheme: Scheme) -> bool:
    """Return whether a linear is likely to lose nothing under `scheme`, as far as its first row shows."""
    if scheme in (FLOAT, stored_scheme(weights, weight)):
        return True
    return target.codec(weight, scheme).recover(weights.load(weight, slice(0, 1))) is not None


def already_ternary(remote_weights: Weights, whole: Callable[[], Weights], target: Format) -> dict[str, Pin]:
    """Return a pin for each float weight that is ternary already.

    One row rules out almost every matrix, so an ordinary model costs next to nothing. `whole`, which downloads the
    model, is called only if a row passes.
    """

    def starts_ternary(weight: Weight) -> bool:
        return bool(as_ternary(remote_weights.load(weight, slice(0, 1))))

    candidates = [
        weight
        for weight in remote_weights.inventory.weights.values()
        if weight.quantizable and _TWO_BITS in target.schemes(weight) and stored_scheme(remote_weights, weight) == FLOAT
    ]
    with ThreadPoolExecutor(_CONCURRENT_READS) as pool:
        passed = list(pool.map(starts_ternary, candidates))
    pins = {}
    for weight in compress(candidates, passed):
        scheme = exact_scheme(whole(), target, weight)
        if scheme and whole().load(weight).any():
            pins[weight.name] = Pin(scheme, f"already ternary: {LOSSLESS}")
    return pins


def find_grids(weights: Weights, target: Format, units: list[Unit]) -> list[Unit]:
    """Return each unit with the schemes on whose grid it lies, as far as its first, middle and last rows show."""

    def sample(weight: Weight, place: float) -> Tensor:
        ranges = weight.runs(_SAMPLE_ELEMENTS)
        values = weights.load(weight, ranges[round(place * (len(ranges) - 1))])
        matrix = values[0] if weight.stacked else values
        return matrix[: -(-_SAMPLE_ELEMENTS // weight.shape[-1])]

    @cache
    def grids(weight: Weight, legal: tuple[Scheme, ...]) -> set[Scheme]:
        if not legal or target.rotates(weight):
            return set()
        middle = sample(weight, 0.5)
        if not _ANY_GRID.recover(middle):
            return set()
        rows = torch.cat([middle, sample(weight, 0), sample(weight, 1)])
        return {scheme for scheme in legal if target.codec(weight, scheme).recover(rows)}

    def with_grids(unit: Unit) -> Unit:
        return unit.on_grids(set.intersection(*(grids(weight, unit.legal) for weight in unit.weights)))

    return [unit if unit.exact else with_grids(unit) for unit in units]


def check_repacked(source: Weights, output: Weights, names: list[str], reporter: Reporter) -> None:
    """Read back the weights that were to be repacked without loss, and compare every value."""
    with reporter.stage("Checking the repacked weights", len(names)) as advance:
        for name in names:
            written = output.inventory.weights[name]
            original = source.inventory.weights[name]
            for part in written.runs(_CHECKED_ELEMENTS):
                if not output.load(written, part).float().equal(source.load(original, part).float()):
                    raise BitwrightError(
                        f"{name} reads back with other values than it was written with. Check the disk."
                    )
            advance(1)


def _artifact(weights: Weights) -> Artifact:
    return cast(Artifact, weights.source)


def _stored_codes(weights: Weights, weight: Weight, part: slice) -> QuantizedTensor:
    """Return a quantized weight's stored codes and scales, arranged as the weight's rows are."""
    entries = _artifact(weights).entries
    # Each stored tensor is read once, and serves every field.
    read: dict[tuple[str, int | None, int | None], QuantizedTensor] = {}

    def gathered(field: str) -> Tensor:
        def read_field(name: str, rows: slice) -> Tensor:
            key = name, rows.start, rows.stop
            if key not in read:
                load = entries[name].rounded
                assert load
                read[key] = load(slice(rows.start, rows.stop))
            values: Tensor = getattr(read[key], field)
            return values

        return weights.gather(weight, part, read_field)

    codes = gathered("codes")
    first = next(iter(read.values()))
    outer = None if first.outer is None else gathered("outer")
    return QuantizedTensor(codes, gathered("scales"), gathered("biases"), first.levels, outer)

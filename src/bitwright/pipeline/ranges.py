"""Keep an output within the ranges of its runtime, which holds in float16 some of what we measure in float32."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from bitwright.allocate.allocation import planned, schemes_of
from bitwright.allocate.plan import PlannedTensor
from bitwright.allocate.units import Unit
from bitwright.calibrate.library import library_windows
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.ranges import overflows
from bitwright.formats.hf.autoround import AutoRound
from bitwright.measure.probe import random_tokens
from bitwright.measure.ranges import FLOAT16_MAX, Range, Ranges, load_ranges, measure_ranges
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import Role
from bitwright.model.weights.weight import Weight
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.entries import open_entry
from bitwright.pipeline.job import Job

#: A type is chosen only if it holds this many times the largest activation that was seen, since other text has larger.
HEADROOM = 4

_RANDOM_WINDOWS = 2
_LIBRARY_WINDOWS = 7  # The built-in passages take their usual share of these, which is four.
_WHY = "its inputs would overflow {scheme} in llama.cpp"


def activation_ranges(job: Job, calibration: Calibration | None) -> Ranges:
    """Return the model's largest activations, or nothing if the format's runtime holds them all.

    The measuring pass records them. Without it, a few hundred tokens are run for them alone.
    """
    source = job.source
    if not (isinstance(job.target, Gguf) or _computes_in_float16(job) or _may_compute_in_float16(job)):
        return {}
    windows = calibration.windows if calibration else _probe_windows(job)
    folder = job.measured(windows) if calibration else job.work.absolute() / keys.probed(source, windows)
    open_entry(folder, job.reporter, checked=set(), files="ranges*.safetensors")
    ranges = load_ranges(source.inventory, folder)
    if ranges is None:
        with job.reporter.stage("Finding the largest activations", source.inventory.layers) as advance:
            job.retry_on_oom(lambda: measure_ranges(source.model, windows, folder, advance))
        ranges = load_ranges(source.inventory, folder)
    return ranges or {}


def _probe_windows(job: Job) -> Windows:
    """Return random tokens and some real text, since the largest activations come at first tokens and delimiters."""
    ids = random_tokens(job.source.inventory)[:_RANDOM_WINDOWS]
    with suppress(BitwrightError):  # A model may come without a tokenizer.
        ids = torch.cat([ids, library_windows(job.source.tokenizer, (_LIBRARY_WINDOWS, ids.shape[1]))])
    return Windows(ids)


def _computes_in_float16(job: Job) -> bool:
    """Return whether the runtime computes in float16.

    Cactus always does. Runtimes other than llama.cpp compute in the dtype that the source was saved in.
    """
    return job.target.name == "cactus" or (job.source.inventory.dtype == "F16" and not isinstance(job.target, Gguf))


def _may_compute_in_float16(job: Job) -> bool:
    """Return whether we choose the runtime's dtype, as for a float32 model that AutoRound's loader narrows.

    Float16 is the more exact choice, and bfloat16 the safe one.
    """
    return isinstance(job.target, AutoRound) and job.source.inventory.dtype == "F32"


def choose_dtype(job: Job, calibration: Calibration | None) -> Job:
    """Return the job with a format that knows whether float16 holds the activations, if it has a choice of dtypes.

    One without a choice is refused if they overflow. A GGUF is kept in range by its types instead, with `TypeLimits`.
    """
    ranges = {} if isinstance(job.target, Gguf) else activation_ranges(job, calibration)
    if not ranges:
        return job
    name = max(ranges, key=lambda name: ranges[name].peak)
    if isinstance(job.target, AutoRound):
        job = replace(job, target=job.target.with_float16(fits=HEADROOM * ranges[name].peak <= FLOAT16_MAX))
    if ranges[name].peak <= FLOAT16_MAX or not _computes_in_float16(job):
        return job
    remedy = "Use --to gguf or --to mlx" if job.target.name == "cactus" else "Save it in bfloat16, or use --to gguf"
    raise job.target.refuse(
        f"its activations reach {ranges[name].peak:,.0f} at {name}, and the runtime would compute in float16, which "
        "gives NaN beyond 65,504",
        remedy,
    )


class TypeLimits:
    """The GGUF types in which llama.cpp can multiply each matrix of one model."""

    def __init__(self, target: Gguf, ranges: Ranges) -> None:
        self._target = target
        self._ranges = ranges

    def restrict(self, unit: Unit) -> Unit:
        """Take from a unit the types that would overflow. A type that the user asked for by name stays."""
        safe = tuple(scheme for scheme in unit.schemes if self._is_safe(unit.weights, scheme))
        legal = tuple(scheme for scheme in unit.legal if self._is_safe(unit.weights, scheme))
        if unit.named or (safe, legal) == (unit.schemes, unit.legal):
            return unit
        if safe:
            return replace(unit, schemes=safe, legal=legal)
        asked = unit.schemes[0]
        others = self._safe_schemes(unit.weights)
        if not others:
            return unit
        # Take the nearest width, preferring a wider one, and float only if nothing else is safe.
        scheme = min(others, key=lambda other: (other == FLOAT, other.bits < asked.bits, abs(other.bits - asked.bits)))
        reason = "; ".join(filter(None, (unit.reason, _WHY.format(scheme=asked))))
        return replace(unit, schemes=(scheme,), legal=(), exact=(), reason=reason)

    def repair(self, tensors: Sequence[PlannedTensor]) -> list[PlannedTensor]:
        """Replace the types of a stored plan that would overflow, with the largest that take no more bytes."""
        target = self._target
        fused: dict[str, list[Weight]] = defaultdict(list)
        for weight in target.inventory.weights.values():
            fused[target.unit(weight)].append(weight)
        repaired = []
        for tensor in tensors:
            weight = target.inventory.weights[tensor.name]
            weights = fused[target.unit(weight)]
            (old,) = schemes_of(target, tensor)
            others = [] if self._is_safe(weights, old) else self._safe_schemes(weights)
            if not others:
                repaired.append(tensor)
                continue
            sizes = {scheme: target.nbytes(weight, scheme) for scheme in others}
            fitting = [scheme for scheme in others if sizes[scheme] <= tensor.bytes]
            new = max(fitting, key=sizes.__getitem__) if fitting else min(others, key=sizes.__getitem__)
            repaired.append(planned(target, weight, [new], None, _WHY.format(scheme=old)))
        return repaired

    def overflowing(self, tensors: Sequence[PlannedTensor], *, on_cuda: bool) -> str | None:
        """Return a message, with the remedy, if activations that were seen overflow the type of any tensor."""
        weights = self._target.inventory.weights
        found = [
            tensor
            for tensor in tensors
            if self._overflows(weights[tensor.name], schemes_of(self._target, tensor)[0], 1, on_cuda=on_cuda)
        ]
        if not found:
            return None
        others = f" and {len(found) - 1} other tensors" if len(found) > 1 else ""
        return (
            f"llama.cpp gives NaN{' on a CUDA GPU' if on_cuda else ''}, since the inputs of {found[0].name}{others} "
            f"overflow the float16 that it uses for {found[0].scheme}. Ask for a size in place of a type, and "
            "Bitwright chooses types that hold them"
        )

    def overflowing_cache(self) -> str | None:
        """Return a message if the KV cache overflows.

        Attention averages the cached values, so they are at least as large as its outputs, which were measured.
        """
        inventory = self._target.inventory
        layers = cache_layers(inventory)
        for weight in inventory.weights.values():
            if weight.role is not Role.ATTENTION or not weight.writes_residual or weight.layer is None:
                continue
            peak = self._range(weight).peak
            if peak > FLOAT16_MAX and layers[weight.layer].kind in ("full", "sliding"):
                return (
                    f"llama.cpp gives NaN, since the values of layer {weight.layer}'s attention reach {peak:,.0f} and "
                    "its cache is in float16. Run it with -ctk bf16 -ctv bf16, which Ollama cannot do"
                )
        return None

    def _safe_schemes(self, weights: Sequence[Weight]) -> list[Scheme]:
        offered = [*self._target.candidates(weights[0]), FLOAT]
        return [scheme for scheme in offered if self._is_safe(weights, scheme)]

    def _is_safe(self, weights: Sequence[Weight], scheme: Scheme) -> bool:
        return not any(self._overflows(weight, scheme, HEADROOM, on_cuda=True) for weight in weights)

    def _overflows(self, weight: Weight, scheme: Scheme, headroom: float, *, on_cuda: bool) -> bool:
        peak, block_sum = self._range(weight)
        block = self._target.options.hadamard
        if block and scheme != FLOAT and self._target.rotates(weight):
            block_sum = max(block_sum, peak * 32 / block**0.5)  # A huge channel adds to all 32, perhaps with one sign.
        kind = self._target.float_dtype(weight) if scheme == FLOAT else scheme.name.upper()
        return overflows(kind, headroom * peak, headroom * block_sum, on_cuda=on_cuda)

    def _range(self, weight: Weight) -> Range:
        """Return the range of a weight's inputs. A tied embedding has that of the head's."""
        parameters = self._target.inventory.parameters_of(weight)
        return next((self._ranges[name] for name in parameters if name in self._ranges), Range(0, 0))

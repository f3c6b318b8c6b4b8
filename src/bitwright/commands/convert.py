"""`bitwright convert`: the same values in another format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.allocate.pins import Pin
from bitwright.allocate.request import SizeRequest
from bitwright.allocate.units import lay_out
from bitwright.backend.resources import Resources
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.hf.compressed_tensors import CompressedTensors
from bitwright.formats.hf.float import write_plain
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.formats.targets import find_target
from bitwright.model.text_only import lacks_towers, text_only_config
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.choices import check_runs, choices_among
from bitwright.pipeline.choosing import choose_plan
from bitwright.pipeline.job import open_job
from bitwright.pipeline.planning import price_model
from bitwright.pipeline.preflight import check_job, with_safe_biases
from bitwright.pipeline.quantized import Quantized
from bitwright.pipeline.ranges import choose_dtype
from bitwright.pipeline.record import record_output, report_failures
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source, open_decoded
from bitwright.pipeline.stages import round_model
from bitwright.pipeline.writing import write_model
from bitwright.progress import Reporter
from bitwright.report.card import command_line
from bitwright.report.documents import write_documents
from bitwright.round.lossless import LOSSLESS, already_ternary, entries_of, exact_scheme, stored_scheme
from bitwright.store.layout import read_checkpoint
from bitwright.store.locate import Location
from bitwright.store.side_files import copy_side_files
from bitwright.store.staging import check_new, check_space, staged_folder
from bitwright.store.work import beside, work_folder

_INSTEAD = "Use --to float, or quantize the original model to this format"


@dataclass(frozen=True)
class Converted:
    """The folder that `convert` has written, with its format and the bytes of its weights."""

    output: Path
    format: str
    bytes: int
    #: The plan, the manifest and the comparison with the artifact. It is None for `float`.
    quantized: Quantized | None

    @property
    def passed(self) -> bool:
        """Whether every check of the output passed. Decoding to float has none."""
        return self.quantized is None or self.quantized.passed


def convert(
    artifact: Location,
    output: Location,
    *,
    to: str,
    pins: Sequence[str] = (),
    low_bits: bool = False,
    max_memory: int | str | None = None,
    llama_cpp: Location | None = None,
    reporter: Reporter | None = None,
) -> Converted:
    """Repack a quantized model in another format without rounding it again, or decode it.

    Args:
        to: A format, or `float` for a float32 checkpoint under the published names.
        pins: Each `GLOB=BITS[/GROUP]`: round these tensors, of those that are still in float, without calibration.

    Raises:
        BitwrightError: If the format cannot hold the same values.
    """
    reporter = reporter or Reporter()
    path = Path(output).expanduser()
    runtime = None if to.lower() == "float" else find_target(to).runtime
    options = Options(runtime=runtime, low_bits=low_bits, llama_cpp=None if llama_cpp is None else str(llama_cpp))
    kind = None if to.lower() == "float" else format_named(to, options)
    if pins and not kind:
        raise BitwrightError("--to float rounds nothing. Drop --set, or name another format.")
    check_new(path, folder=True)
    resources = Resources.of("cpu", max_memory)
    if kind is None:
        with open_decoded(artifact, reporter, resources, None, llama_cpp) as decoded:
            return _decode(decoded, path, reporter)
    if isinstance(open_either(artifact), GgufModel):
        raise BitwrightError(
            f"{artifact} is a GGUF model, which is not repacked. Decode it with --to float or, if it is in float or "
            "Q8_0, use `bitwright quantize`."
        )
    source = Source(artifact, reporter, resources, kind.why_no_mtp(options))
    target = _target(source, kind, with_safe_biases(source, options, reporter))
    request = SizeRequest(bits=str(FLOAT), pins=pins)
    target, settled = _repackable(source, target, reporter)
    if target.packs_ternary:
        settled |= already_ternary(source.weights, lambda: source.weights, target)
    if not settled and not pins:
        raise BitwrightError(f"{source.name} has no quantized tensors to repack. Use `bitwright quantize`.")
    target, units = lay_out(target, request, settled)
    check_runs(target, {weight: unit.schemes[0] for unit in units for weight in unit.weights})
    with (
        work_folder(beside(path), named=False, keep=False) as work,
        staged_folder(path) as folder,
        open_job(source, target, Settings("quick"), work, None, reporter) as job,
    ):
        choices = choices_among(units, target, request)
        job.notices.extend(choices.notices)
        job = check_job(job, choices, path)
        job = choose_dtype(job, None)
        plan = choose_plan(job, None, price_model(job, None, choices))
        labels = source.labelled(Labels())
        rounded = round_model(job, None, plan)
        written = write_model(job, plan, rounded, folder, labels)
        result = record_output(job, None, plan, written, folder, path)
        command = command_line("convert", result.manifest.source, {"to": to, "pins": pins, "low_bits": low_bits})
        write_documents(result, folder, command, labels, job.notices, job.target)
        report_failures(job, result)
    return Converted(path, to, result.manifest.bytes, result)


def _decode(source: Source, path: Path, reporter: Reporter) -> Converted:
    """Write the source as a float32 checkpoint."""
    inventory = source.inventory
    text_config = None
    if lacks_towers(inventory):  # Transformers would fill the towers with random numbers.
        text_config = text_only_config(inventory)
        reporter.notice(
            f"{source.name} has no towers, so the output is its language model, {text_config['model_type']}."
        )
    check_space({path: 4 * inventory.parameters})
    side_files = source.local.checkpoint
    source.name_left_out_files()
    weights = source.model.weights
    if text_config:
        text_inventory = take_inventory(text_config, weights.source.tensors)
        weights = Weights(weights.source, text_inventory, weights.backend, weights.transforms)
    with staged_folder(path) as folder, reporter.stage("Decoding", inventory.parameters) as advance:
        write_plain(weights, folder, advance)
        copy_side_files(side_files, folder)
        source.check_unchanged()
    return Converted(path, "float", read_checkpoint(path).nbytes, None)


def _target(source: Source, kind: type[Format], options: Options) -> Format:
    """Make the format, with the source's Hadamard rotation and its rounding of activations and of the cache."""
    weights = source.weights
    if kind is CompressedTensors:
        weights_only = not any(entry.inputs for entry in source.artifact.entries.values())
        cache = "fp8" if source.local.cache_scales() else None
        options = options.model_copy(update={"weights_only": weights_only, "kv_cache": cache})
    bases = {name: entries_of(weights, weight)[0].basis for name, weight in source.inventory.weights.items()}
    rotated = {name: load_basis for name, load_basis in bases.items() if load_basis}
    target = kind(source.inventory, options)
    if rotated:
        load_basis = next(iter(rotated.values()))
        return target.with_rotation(set(rotated), load_basis().block)
    return target


def _repackable(source: Source, target: Format, reporter: Reporter) -> tuple[Format, dict[str, Pin]]:
    """Pin every quantized weight to a scheme that keeps its values, or refuse the conversion.

    The format is returned too, with the first of its scale dtypes that holds them all.
    """
    weights = source.weights
    usual_dtype = target.scale_dtype
    quantized = [weight for weight in source.inventory.weights.values() if stored_scheme(weights, weight) != FLOAT]
    with reporter.stage("Checking what can be repacked", 1):
        for dtype in dict.fromkeys((usual_dtype, *target.other_scale_dtypes)):
            target = target.with_scale_dtype(dtype)
            settled = {}
            for weight in quantized:
                scheme = exact_scheme(weights, target, weight)
                if not scheme:
                    break
                settled[weight.name] = Pin(scheme, LOSSLESS)
            else:
                if dtype != usual_dtype:
                    reporter.notice(
                        f"The scales need {dtype} to stay exact, so the runtime may compute in a wider dtype."
                    )
                return target, settled
    raise target.refuse(f"{weight.name} {_why_not(source, target, weight)}", _INSTEAD)


def _why_not(source: Source, target: Format, weight: Weight) -> str:
    """Say why a weight cannot be repacked, in words that follow its name."""
    scheme = stored_scheme(source.weights, weight)
    if scheme is None:
        return "is stored in a way that has no equivalent there"
    if scheme not in target.schemes(weight):
        reason = target.why_not_quantizable(weight) or target.why_not(scheme) or "that scheme does not exist there"
        return f"is {scheme}, and {reason}"
    return "has grids or a column order that it cannot hold, and would be rounded a second time"

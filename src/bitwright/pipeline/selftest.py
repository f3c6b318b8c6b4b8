"""Before a device is trusted with a job, it runs a small whole one beside the CPU."""

import random
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bitwright.allocate.request import SizeRequest
from bitwright.backend.device import BACKENDS, CPU, Backend, is_out_of_memory
from bitwright.backend.precision import PrecisionName
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.model.graph.meta_model import first_line
from bitwright.model.tiny import generate_checkpoint
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.choices import list_choices
from bitwright.pipeline.job import Job, open_job
from bitwright.pipeline.output import compare_output
from bitwright.pipeline.planning import price_model
from bitwright.pipeline.ranges import choose_dtype
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.stages import measure_model, round_model
from bitwright.pipeline.writing import write_model
from bitwright.progress import Quiet, Reporter
from bitwright.store.pinned import PIECE_BYTES, fill, pieces

#: The device's KL of the CPU's files may differ from the CPU's by this share.
SAME_FILES = 0.02
#: The KL of the device's own files may be higher by this share. Any change in the order of sums gives other codes, and
#: in so small a model that moves the KL by several percent.
OWN_FILES = 0.2

_CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_SETTINGS = Settings(tokens=1024)
#: The job's tensors each fit one pinned buffer. This many bytes take two whole ones and part of a third.
_COPIED_BYTES = PIECE_BYTES * 5 // 2


def self_tested(resources: Resources, reporter: Reporter) -> Resources:
    """Test the device, and return the resources without any device or precision that `auto` chose and that fails.

    A device that the user named is refused if it fails.
    """
    if resources.device == CPU:
        return resources
    with reporter.stage(f"Testing {resources.device}", 1):
        is_auto = resources.precision == "auto"
        in_bfloat16 = resources.precision == "bfloat16" or (is_auto and resources.backend.has_bfloat16())
        device = resources.device
        if type(resources.backend).count() > 1:
            device = torch.device(device.type, device.index or 0)
        fault = _fault_now(device, "bfloat16" if in_bfloat16 else "float32")
        if fault and in_bfloat16 and is_auto and not _fault_now(device, "float32"):
            reporter.notice(f"{resources.device} fails a small job in bfloat16, so float32 is used: {fault}.")
            return replace(resources, precision="float32")
    if not fault:
        return resources
    if resources.asked != "auto":
        raise BitwrightError(f"{resources.device} fails a small job: {fault}. Use --device cpu, or another torch.")
    reporter.notice(f"{resources.device} fails a small job, so the CPU is used: {fault}.")
    return resources.on(Backend())


def check_workers(job: Job) -> None:
    """Test the GPU of each of a job's workers, and refuse the job if one fails."""
    if job.workers.local or job.workers.capacity().device == "cpu":
        return
    backend = job.source.resources.backend.at(job.precision)
    faults: list[str | None] = []
    with job.reporter.stage("Testing the workers", job.workers.count) as advance:
        for owner in range(job.workers.count):
            faults.append(job.workers.call(_worker_fault, backend, None, owner))
            advance(1)
    for fault in faults:
        if fault:
            raise BitwrightError(f"A worker's GPU fails a small job: {fault}. Mend it, or name another --device.")


def _worker_fault(backend: Backend, _task: None) -> str | None:
    return _fault_now(backend.device, "float32" if backend.precision.exact else "bfloat16")


class _ShortOfMemoryError(Exception):
    """The test ran out of memory. That may pass, so it is raised and not cached with the device's faults."""


def _fault_now(device: torch.device, precision: PrecisionName) -> str | None:
    try:
        return _fault(device, precision)
    except _ShortOfMemoryError:
        return "other programs leave it too little memory"


@cache
def _fault(device: torch.device, precision: PrecisionName) -> str | None:
    """Run a tiny job on the CPU and on the device, and return what is wrong with the device, if anything is."""
    with TemporaryDirectory(prefix="bitwright-") as name:
        root = Path(name)
        model = generate_checkpoint(root / "model", _CONFIG)
        cpu_job, cpu_text = _job(model, Resources(precision="float32"), root / "cpu", None)
        expected = _kl(cpu_job, cpu_text, root / "cpu")
        try:
            resources = Resources(precision=precision).on(BACKENDS[device.type](device))
            fault = _copy_fault(device) if resources.backend.discrete else None
            if fault:
                return fault
            job, text = _job(model, resources, root / "device", cpu_text)
            if not (job.calibrate() or text).windows.calibration.max() < job.source.inventory.vocabulary:
                return "it samples tokens that do not exist"
            same_files_kl = _kl(job, text, root / "cpu")
            device_files_kl = _kl(cpu_job, cpu_text, root / "device")
        except Exception as error:  # A device may lack any operation.
            if is_out_of_memory(error):
                raise _ShortOfMemoryError from error
            return f"{type(error).__name__}: {first_line(error)}"
    # These are written so that a KL of NaN fails.
    if not abs(same_files_kl / expected - 1) <= SAME_FILES:
        return f"it measures a KL of {same_files_kl:.3g} where the CPU measures {expected:.3g}"
    if not device_files_kl / expected - 1 <= OWN_FILES:
        return f"its output has a KL of {device_files_kl:.3g}, and the CPU's {expected:.3g}"
    return None


def _copy_fault(device: torch.device) -> str | None:
    """Send a large tensor to the device and back as weights and work files travel: in pieces, from several threads."""
    sent = random.Random(0).randbytes(_COPIED_BYTES)

    def read(start: int, buffer: memoryview) -> None:
        buffer[:] = sent[start : start + len(buffer)]

    tensor = torch.zeros(len(sent), dtype=torch.uint8, device=device)
    fill(tensor, read, 0, readers=3)
    if tensor.cpu().numpy().tobytes() != sent:
        return "a large tensor is damaged on its way to the device"
    if b"".join(bytes(piece) for piece in pieces(tensor)) != sent:
        return "a large tensor is damaged on its way from the device"
    return None


def _job(model: Path, resources: Resources, folder: Path, text: Calibration | None) -> tuple[Job, Calibration]:
    """Quantize a model into `folder`, on the given text or else on its own, and return the job and that text."""
    source = Source(model, Quiet(), resources)
    work = folder.with_suffix(".work")
    target = format_named("mlx", Options())(source.inventory, Options())
    folder.mkdir()
    work.mkdir()
    with open_job(source, target, _SETTINGS, work, None, Quiet()) as job:
        text = text or job.calibrate()
        assert text
        measure_model(job, text)
        target, choices = list_choices(source, target, SizeRequest(bpw=4.5), Quiet())
        job = choose_dtype(replace(job, target=target), text)
        frontier = price_model(job, text, choices)
        plan = frontier.plan_for(frontier.budget)
        write_model(job, plan, round_model(job, text, plan), folder)
    return job, text


def _kl(job: Job, text: Calibration, folder: Path) -> float:
    return compare_output(job, text, folder, folder.name, None).artifacts[0].kl

"""One model, one format and one work folder, from the first checks to a plan."""

from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bitwright.allocate.allocation import allocate, check_entries
from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.allocate.prices import measured_prices
from bitwright.allocate.priors import prior_prices
from bitwright.allocate.request import Unit
from bitwright.checkpoint.staging import check_space
from bitwright.errors import BitwrightError
from bitwright.formats.format import Format
from bitwright.measure.passes import disk_bytes, is_measured, measure
from bitwright.measure.statistics import Measurements
from bitwright.pipeline.calibration import Calibration, Calibrator
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.sizes import format_size

_SOFTWARE = ("bitwright", "torch", "transformers", "numba")


class Job:
    """Construction reads the calibration text, and `check` the weights, so that both fail before the long work."""

    def __init__(self, source: Source, target: Format, settings: Settings, work: Path, reporter: Reporter) -> None:
        self.source, self.target, self.settings, self.work, self.reporter = source, target, settings, work, reporter
        self._calibrator = Calibrator(source, settings, work, reporter) if settings.calibrated else None
        if not settings.calibrated and not settings.planned and (settings.calibration or settings.tokens):
            reporter.notice("--effort quick uses no calibration, so --calibration and --tokens have no effect.")

    def check(self, outputs: dict[Path, int]) -> None:
        """Refuse damaged weights, and a disk without room for the measurements and for `outputs`."""
        check_space(outputs)
        self.source.check_values(self.target.scale_dtype)
        if self._calibrator:
            ready = self._calibrator.ready
            needed = disk_bytes(self.source.inventory, ready.record.tokens if ready else self._calibrator.tokens)
            if ready:
                held = sum(file.stat().st_size for file in self._folder(ready).glob("*"))
                needed = 0 if is_measured(self._folder(ready)) else max(0, needed - held)
            check_space(outputs | {self.work: needed})

    @cached_property
    def calibration(self) -> Calibration | None:
        return self._calibrator.get() if self._calibrator else None

    @cached_property
    def measurements(self) -> Measurements | None:
        if self.calibration is None:
            return None
        folder, windows = self._folder(self.calibration), self.calibration.windows.calibration
        folder.mkdir(exist_ok=True)
        return measure(self.source.model, windows, self.settings.seed, folder, self.reporter)

    def make_plan(self, units: list[Unit], budget: int | None) -> Plan:
        candidates = {weight.name: unit.schemes for unit in units for weight in unit.weights}
        if self.measurements:
            prices = measured_prices(self.source.weights, self.target, candidates, self.measurements, self.reporter)
        else:
            prices = prior_prices(self.source.inventory, candidates)
        tensors = allocate(self.target, units, prices, budget, "measured" if self.measurements else "prior")
        plan = Plan(
            format=self.target.name,
            effort=self.settings.effort,
            evidence="measured" if self.measurements else "priors",
            source=self.source.record,
            calibration=self.calibration.record if self.calibration else None,
            seed=self.settings.seed,
            software=software(),
            budget_bytes=budget,
            left_out=self.source.inventory.left_out,
            **_totals(self.target, tensors),
        )
        if budget and plan.bytes < 0.99 * budget:
            self.reporter.notice(f"No scheme makes use of the budget's last {format_size(budget - plan.bytes)}.")
        return plan

    def _folder(self, calibration: Calibration) -> Path:
        record = calibration.record
        return self.work / f"measured-{self.source.key(record.sha256, record.length, self.settings.seed)}"


def software() -> dict[str, str]:
    return {package: version(package) for package in _SOFTWARE}


def adopt_plan(plan: Plan, target: Format, reporter: Reporter) -> Plan:
    """A stored plan, checked against the model's headers, with its totals brought up to date after any edits."""
    if plan.format != target.name:
        raise BitwrightError(f"The plan is for {plan.format}, not {target.name}. Use --to {plan.format}.")
    adopted = plan.model_copy(update=_totals(target, check_entries(target, plan.tensors)))
    if plan.budget_bytes is not None and adopted.bytes > plan.budget_bytes:
        reporter.notice(
            f"As edited, the plan takes {format_size(adopted.bytes)}, "
            f"which is over the {format_size(plan.budget_bytes)} that it was made for."
        )
    return adopted


def _totals(target: Format, tensors: list[PlannedTensor]) -> dict[str, Any]:
    nbytes = sum(tensor.bytes for tensor in tensors)
    losses = [tensor.predicted_loss for tensor in tensors if tensor.predicted_loss is not None]
    return {
        "tensors": tuple(tensors),
        "bytes": nbytes,
        "bpw": 8 * nbytes / target.inventory.parameters,
        "predicted_loss": float(f"{sum(losses):.4g}") if len(losses) == len(tensors) else None,
    }

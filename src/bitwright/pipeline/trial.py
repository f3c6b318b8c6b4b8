"""Try a shrunken twin of the model in the format's own runtime, since every other comparison runs in Transformers."""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Format, Outcome
from bitwright.formats.options import Options
from bitwright.formats.rope import remove_known_departures
from bitwright.formats.runtime import TOKENS, RejectedError, Runtime, UntriedError
from bitwright.model.graph.meta_model import (
    MODEL_ERRORS,
    Config,
    architecture_of,
    build_meta_model,
    first_line,
    set_tensor,
)
from bitwright.model.graph.roles import TOWERS
from bitwright.model.graph.trace import graph_of
from bitwright.model.tiny import RandomTensors, tiny_configs
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.store.header import TensorInfo
from bitwright.store.privacy import without_locations
from bitwright.store.tensors import DTYPE_NAMES

#: Of the median token's relative error. Float32 gives 1e-6, and an approximated GELU 1e-3.
SLIGHT, CLEAR = 0.01, 0.05

_NOISE_FACTOR, _GROSS = 2, 0.25
_MOST_PARAMETERS = 100_000_000
_INSTEAD = "Use --to autoround"


class Verdict(NamedTuple):
    #: What the runtime does, if it does not follow Transformers.
    finding: str | None = None
    refuses: bool = False
    #: Whether it runs the model, to other results.
    silent: bool = False


_verdicts: dict[str, Verdict] = {}


def check_runtime(target: Format) -> list[str]:
    """Refuse a model that its installed runtimes clearly get wrong. Lesser findings are returned, as notices."""
    findings: list[Verdict] = []
    runtimes = target.runtimes()
    for runtime in runtimes:
        key = json.dumps([runtime.name, target.inventory.tied, target.inventory.config], sort_keys=True)
        if key not in _verdicts:
            _verdicts[key] = _try(runtime, target)
        if not (verdict := _verdicts[key]).finding:
            return [f"{earlier.finding}. Load it with {runtime.name}." for earlier in findings]
        findings.append(verdict)
        if verdict.silent:  # whoever uses the usual loader would never know
            break
    if clear := next((verdict.finding for verdict in findings if verdict.refuses), None):
        raise target.refuse(clear, _INSTEAD)
    if any(runtime.must_pass for runtime in runtimes):
        raise target.refuse(f"no runtime is known to load it. {findings[0].finding}", _INSTEAD)
    return [f"{verdict.finding}." for verdict in findings[:1]]


def write_float(target: Format, weights: Weights, folder: Path) -> None:
    target.attach(weights)
    writer, outcomes = target.writer(folder), {}
    for name, weight in weights.inventory.weights.items():
        tensors = target.keep(weight, weights.load(weight), None)
        writer.add({stored: [tensor] for stored, tensor in tensors.items()})
        outcomes[name] = [Outcome(str(FLOAT), tuple(tensors), 0)]
    writer.finish()
    target.describe(Contents(folder, "twin", dict.fromkeys(outcomes, (FLOAT,)), outcomes, _no_tokenizer))


def _no_tokenizer() -> Any:
    raise NotImplementedError("a twin has no tokenizer")


def _try(runtime: Runtime, target: Format) -> Verdict:
    try:
        error = _confirmed_error(runtime, target)
    except RejectedError as failure:
        reason = without_locations(str(failure))
        verdict = Verdict(f"{runtime.name} fails on a shrunken copy of the model ({reason})", True)
    except (UntriedError, BitwrightError, OSError) as failure:
        return Verdict(f"The model was not tried in {runtime.name}: {without_locations(first_line(failure))}")
    else:
        if error <= SLIGHT:
            return Verdict()
        finding = f"{runtime.name} departs from Transformers on a shrunken copy of the model, by {error:.0%} of"
        verdict = Verdict(f"{finding} the logits, so it ignores a setting of config.json", not error < CLEAR, True)
    if verdict.refuses and runtime.is_old():
        return Verdict(f"{verdict.finding}. That release is old, and a later one may run it")
    return verdict


def _confirmed_error(runtime: Runtime, target: Format) -> float:
    """Shrinking may itself give sizes that do not fit, so a complaint about shapes counts only at full width."""
    inventory = target.inventory
    config = architecture_of(inventory.config)
    for place in (config, config.get("text_config") or {}):
        place["tie_word_embeddings"] = inventory.tied
    twins = tiny_configs(config, TOKENS)
    for twin in twins:
        _fit_short_factors(twin.get("text_config") or twin)
        if target.has_mismatch:  # a departure that the user has been told of must not hide another
            remove_known_departures(twin)
    try:
        return _error(runtime, inventory, twins)
    except RejectedError as failure:
        if "shape" not in str(failure):
            raise
        try:
            return _error(runtime, inventory, twins[-1:])
        except UntriedError as error:
            raise UntriedError(f"it rejects a shrunken copy, perhaps only for its sizes ({failure})") from error


def _fit_short_factors(text: Config) -> None:
    """Let LongRoPE take the trial's tokens for a short text, as it does in every model of a real size."""
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    for place in (text, rope) if "short_factor" in rope else ():
        if length := place.get("original_max_position_embeddings"):
            place["original_max_position_embeddings"] = max(length, TOKENS)


def _error(runtime: Runtime, inventory: Inventory, twins: list[Config]) -> float:
    model, weights = _twin(inventory, twins)
    target = runtime.format(weights.inventory, Options())
    with tempfile.TemporaryDirectory(prefix="bitwright-twin-") as folder:
        write_float(target, weights, Path(folder))
        del weights
        ids, found = runtime.run(Path(folder))
    expected = _logits(model, ids)[-len(found) - 1 : -1]
    if (error := median_error(found, expected)) <= SLIGHT:
        return error
    # A deep random model with sharp attention, such as Gemma 4's twin, amplifies a runtime's 16-bit tables.
    for linear in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        linear.register_forward_hook(lambda _module, _inputs, output: output.half().float())
    noise = median_error(_logits(model, ids)[-len(found) - 1 : -1], expected)
    if error < _NOISE_FACTOR * noise and error >= _GROSS:
        raise UntriedError("a shrunken copy of it is too sensitive to rounding")
    return 0 if error < _NOISE_FACTOR * noise else error


@dataclass
class SavedTensors:
    """Tensors as Transformers would save them."""

    config: Config
    values: dict[str, Tensor]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: TensorInfo(DTYPE_NAMES[value.dtype], tuple(value.shape)) for name, value in self.values.items()}

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        return self.values[name][part] if self.values[name].dim() else self.values[name]


def _twin(inventory: Inventory, twins: list[Config]) -> tuple[Any, Weights]:
    """The first that Transformers runs, and its weights."""
    for twin in twins:
        try:
            model, graph = build_meta_model(twin), graph_of(twin)
            if sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS:
                break
            source = RandomTensors(twin, model, norms=1.0)
            # Some runtimes drop these, and are judged by the model's own in `check_source`.
            values = {name: source.load(name) for name in source.tensors}
            values |= {name: 0 * value for name, value in values.items() if name.endswith("e_score_correction_bias")}
            for name in graph.shapes:
                set_tensor(model, name, values[graph.ties.get(name, name)])
            finite = _logits(model, torch.arange(3, 3 + TOKENS)).isfinite().all()
            weights = Weights(SavedTensors(twin, revert_weight_conversion(model, values)))
        except (BitwrightError, *MODEL_ERRORS):
            continue
        if finite and _language(weights.inventory) == _language(inventory):
            return model, weights
        break
    raise UntriedError("no small copy of it can be made")


def _language(inventory: Inventory) -> set[str]:
    return {name for weight in inventory.weights.values() if weight.role not in TOWERS for name in weight.fills}


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids[None].clone(), use_cache=False).logits[0]  # type: ignore[no-any-return]


def median_error(found: Tensor, expected: Tensor) -> float:
    """A near tie may send a token to other experts, so the median is judged."""
    found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())

"""Try a tiny random copy of the model in the format's own runtime, before the long work.

Every other comparison runs in Transformers, and so cannot see a runtime that reads the config differently. The copy
has the model's settings and layers at a small width. It is written in float, and its logits in the runtime are held
against those in Transformers.
"""

import json
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitwright.errors import BitwrightError
from bitwright.evaluate.diagnosis import NotScoredError, RuntimeFaultError, TooSlowError
from bitwright.evaluate.runtimes import LIBRARY_REMEDY, LLAMA_CPP, Scorer
from bitwright.formats.base import Format, Runtime
from bitwright.formats.float_copy import write_float
from bitwright.formats.gguf.write import FILE
from bitwright.formats.options import Options
from bitwright.formats.read.model import open_model
from bitwright.formats.rope import remove_known_departures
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

#: How many tokens a runtime is tried on.
TOKENS = 32

#: These bound the median token's relative error. Float32 gives 1e-6, and an approximated GELU 1e-3. A runtime passes
#: up to the first, and is refused from the second.
SLIGHT = 0.01
CLEAR = 0.05

#: An error below so many times that of 16-bit rounding is put down to rounding.
_NOISE_FACTOR = 2
#: If rounding explains an error as large as this, the trial can tell nothing.
_GROSS = 0.25
_MOST_PARAMETERS = 100_000_000
_TIMEOUT_SECONDS = 120
_INSTEAD = "Use --to autoround"


class Verdict(NamedTuple):
    """The result of trying one model in one runtime."""

    #: What the runtime does, if it does not follow Transformers.
    finding: str | None = None
    #: Whether that is reason to refuse the job.
    refuses: bool = False
    #: Whether the runtime runs the model without complaint, but to other results.
    silent: bool = False


#: A trial takes seconds, so each runtime is tried once on each config.
_verdicts: dict[str, Verdict] = {}


def check_runtime(target: Format) -> list[str]:
    """Refuse a model that its installed runtimes clearly get wrong. Lesser findings are returned, as notices."""
    findings: list[Verdict] = []
    runtimes = target.runtimes()
    for runtime in runtimes:
        key = json.dumps(
            [runtime.title, str(runtime.library), target.inventory.tied, target.inventory.config], sort_keys=True
        )
        if key not in _verdicts:
            _verdicts[key] = _try(runtime, target)
        verdict = _verdicts[key]
        if not verdict.finding:
            return [f"{earlier.finding}. Load it with {runtime.title}." for earlier in findings]
        findings.append(verdict)
        if verdict.silent:  # Another runtime is no remedy, since whoever uses the usual one would never know.
            break
    for verdict in findings:
        if verdict.refuses and verdict.finding:
            raise target.refuse(verdict.finding, _INSTEAD)
    if any(runtime.must_pass for runtime in runtimes):
        raise target.refuse(f"no runtime is known to load it. {findings[0].finding}", _INSTEAD)
    return [f"{verdict.finding}." for verdict in findings[:1]]


def _try(runtime: Runtime, target: Format) -> Verdict:
    """Run the trial, and put its result in words. An old release of the runtime is no reason to refuse."""
    if runtime.name == LLAMA_CPP and not runtime.library:
        return Verdict(f"The model was not tried in {runtime.title}: its library was not found. {LIBRARY_REMEDY}")
    try:
        error = _confirmed_error(runtime, target)
    except RuntimeFaultError as failure:
        verdict = Verdict(f"{runtime.title} fails on a shrunken copy of the model ({failure})", refuses=True)
    except (BitwrightError, OSError) as failure:
        return Verdict(f"The model was not tried in {runtime.title}: {without_locations(first_line(failure))}")
    else:
        if error <= SLIGHT:
            return Verdict()
        finding = (
            f"{runtime.title} departs from Transformers on a shrunken copy of the model, by {error:.0%} of the logits, "
            "so it ignores a setting of config.json"
        )
        verdict = Verdict(finding, refuses=not error < CLEAR, silent=True)  # An error of NaN refuses too.
    if verdict.refuses and runtime.is_old():
        return Verdict(f"{verdict.finding}. That release is old, and a later one may run it")
    return verdict


def _confirmed_error(runtime: Runtime, target: Format) -> float:
    """Return the runtime's error on a tiny copy of the model.

    Shrinking may itself give sizes that do not fit, so a complaint about shapes counts only at full width.
    """
    inventory = target.inventory
    config = architecture_of(inventory.config)
    for place in (config, config.get("text_config") or {}):
        place["tie_word_embeddings"] = inventory.tied
    configs = tiny_configs(config, TOKENS)
    for tiny in configs:
        _fit_short_factors(tiny.get("text_config") or tiny)
        if target.has_mismatch:  # A departure that the user has been told of must not hide another.
            remove_known_departures(tiny)
    try:
        return _error(runtime, inventory, configs)
    except RuntimeFaultError as failure:
        if "shape" not in str(failure):
            raise
        try:
            return _error(runtime, inventory, configs[-1:])
        except RuntimeFaultError:
            raise
        except NotScoredError as error:
            raise NotScoredError(f"it rejects a shrunken copy, perhaps only for its sizes ({failure})") from error


def _fit_short_factors(text: Config) -> None:
    """Let LongRoPE take the trial's tokens for a short text, as it does in every model of a real size."""
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if "short_factor" not in rope:
        return
    for place in (text, rope):
        length = place.get("original_max_position_embeddings")
        if length:
            place["original_max_position_embeddings"] = max(length, TOKENS)


def _error(runtime: Runtime, inventory: Inventory, configs: list[Config]) -> float:
    """Return the median error of the runtime's logits, or zero if 16-bit rounding explains it."""
    model, weights = _tiny_model(inventory, configs)
    target = runtime.format(weights.inventory, Options())
    with tempfile.TemporaryDirectory(prefix="bitwright-twin-") as folder:
        write_float(target, weights, Path(folder))
        del weights
        ids, found = run_in(runtime, Path(folder))
    scored = slice(-len(found) - 1, -1)
    expected = _logits(model, ids)[scored]
    error = median_error(found, expected)
    if error <= SLIGHT:
        return error
    # A deep random model with sharp attention, such as a tiny Gemma 4, amplifies a runtime's 16-bit tables.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, output: output.half().float())
    noise = median_error(_logits(model, ids)[scored], expected)
    is_noise = error < _NOISE_FACTOR * noise
    if is_noise and error >= _GROSS:
        raise NotScoredError("a shrunken copy of it is too sensitive to rounding")
    return 0 if is_noise else error


def run_in(runtime: Runtime, folder: Path) -> tuple[Tensor, Tensor]:
    """Run a folder's model on seeded random tokens. Return their ids, and logits that end at the last but one.

    llama.cpp is judged by the second half of the tokens, where a fault in the positions shows most.
    """
    ids = torch.randint(3, 64, (TOKENS,), generator=torch.Generator().manual_seed(0))
    is_gguf = runtime.name == LLAMA_CPP
    files = open_model(folder / FILE if is_gguf else folder)
    scorer = Scorer(runtime.name, files, library=str(runtime.library or ""), exact=True)
    try:
        with scorer.logits(ids[None], _TIMEOUT_SECONDS) as read:
            logits = read(TOKENS)
    except NotScoredError as failure:
        raise _as_finding(failure) from failure
    first = TOKENS // 2 if is_gguf else 0
    return ids, logits[first:-1]


def _as_finding(failure: NotScoredError) -> NotScoredError:
    """Return a runtime's failure as a clause for a verdict. It is a `RuntimeFaultError` only if it may refuse the job.

    A bare crash may come of the copy's odd sizes, and MLX raises a RuntimeError for what its back end cannot do.
    """
    if isinstance(failure, TooSlowError):
        return NotScoredError(f"it took more than {_TIMEOUT_SECONDS} seconds")
    reason = failure.cause.removeprefix("error loading model: ") or str(failure)
    if re.search(r"Model type \S+ not supported", reason):
        return NotScoredError("it lacks this type of model")
    if re.fullmatch(r"(signal|status) \d+", reason):
        return NotScoredError(f"it ended with {reason}")
    if isinstance(failure, RuntimeFaultError) and failure.is_explained and not reason.startswith("RuntimeError"):
        return RuntimeFaultError(reason)
    return NotScoredError(reason)


@dataclass
class SavedTensors:
    """Tensors as Transformers would save them."""

    config: Config
    values: dict[str, Tensor]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The dtype and shape of each tensor, as a header would give them."""
        return {name: TensorInfo(DTYPE_NAMES[value.dtype], tuple(value.shape)) for name, value in self.values.items()}

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        """Return a tensor, or a slice of its first axis."""
        return self.values[name][part] if self.values[name].dim() else self.values[name]


def _tiny_model(inventory: Inventory, configs: list[Config]) -> tuple[Any, Weights]:
    """Build the first of these configs that Transformers runs, and return that model and its random weights."""
    for tiny in configs:
        try:
            model = build_meta_model(tiny)
            graph = graph_of(tiny)
            if sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS:
                break
            source = RandomTensors(tiny, model, norms=1.0)
            values = {name: source.load(name) for name in source.tensors}
            # Some runtimes drop selection biases, and `check_source` judges that by the real model's.
            values |= {name: 0 * value for name, value in values.items() if name.endswith("e_score_correction_bias")}
            for name in graph.shapes:
                set_tensor(model, name, values[graph.ties.get(name, name)])
            finite = _logits(model, torch.arange(3, 3 + TOKENS)).isfinite().all()
            weights = Weights(SavedTensors(tiny, revert_weight_conversion(model, values)))
        except (BitwrightError, *MODEL_ERRORS):
            continue
        if finite and _language_parameters(weights.inventory) == _language_parameters(inventory):
            return model, weights
        break
    raise NotScoredError("no small copy of it can be made")


def _language_parameters(inventory: Inventory) -> set[str]:
    return {name for weight in inventory.weights.values() if weight.role not in TOWERS for name in weight.fills}


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids[None].clone(), use_cache=False).logits[0]  # type: ignore[no-any-return]


def median_error(found: Tensor, expected: Tensor) -> float:
    """Return the median over tokens of ‖found − expected‖ / ‖expected‖, for centred logits [tokens, vocabulary].

    A near tie may send a token to other experts, which would spoil a mean.
    """
    found = found - found.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())

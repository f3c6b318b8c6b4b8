"""Quantize language models to a size budget, spending the bits where they are measured to matter.

Names are imported when first used, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitwright.allocate.plan import Plan as Plan
    from bitwright.allocate.plan import load_plan as load_plan
    from bitwright.commands.compare import compare as compare
    from bitwright.commands.plan import plan as plan
    from bitwright.commands.quantize import Quantized as Quantized
    from bitwright.commands.quantize import quantize as quantize
    from bitwright.errors import BitwrightError as BitwrightError
    from bitwright.evaluate.results import Comparison as Comparison
    from bitwright.evaluate.results import Score as Score
    from bitwright.pipeline.manifest import Manifest as Manifest
    from bitwright.pipeline.manifest import load_manifest as load_manifest
    from bitwright.progress import Reporter as Reporter

_HOMES = {
    "BitwrightError": "errors",
    "Comparison": "evaluate.results",
    "Manifest": "pipeline.manifest",
    "Plan": "allocate.plan",
    "Quantized": "commands.quantize",
    "Reporter": "progress",
    "Score": "evaluate.results",
    "compare": "commands.compare",
    "load_manifest": "pipeline.manifest",
    "load_plan": "allocate.plan",
    "plan": "commands.plan",
    "quantize": "commands.quantize",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

"""Quantize language models to a size budget, spending the bits where they are measured to matter.

Names are imported when first used, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitwright.allocate.plan import Plan as Plan
    from bitwright.allocate.plan import load_plan as load_plan
    from bitwright.auditing.gate import Evidence as Evidence
    from bitwright.auditing.live import LoadedAudit as LoadedAudit
    from bitwright.auditing.live import audit_loaded as audit_loaded
    from bitwright.auditing.results import Audit as Audit
    from bitwright.auditing.results import Finding as Finding
    from bitwright.commands.audit import audit as audit
    from bitwright.commands.compare import compare as compare
    from bitwright.commands.convert import Converted as Converted
    from bitwright.commands.convert import convert as convert
    from bitwright.commands.generate import Generation as Generation
    from bitwright.commands.generate import generate as generate
    from bitwright.commands.inspect import inspect as inspect
    from bitwright.commands.plan import plan as plan
    from bitwright.commands.publish import Published as Published
    from bitwright.commands.publish import publish as publish
    from bitwright.commands.quantize import quantize as quantize
    from bitwright.errors import BitwrightError as BitwrightError
    from bitwright.evaluate.results import Comparison as Comparison
    from bitwright.evaluate.results import Score as Score
    from bitwright.inspecting.summary import Inspection as Inspection
    from bitwright.pipeline.manifest import Manifest as Manifest
    from bitwright.pipeline.manifest import load_manifest as load_manifest
    from bitwright.pipeline.quantized import Quantized as Quantized
    from bitwright.progress import Reporter as Reporter

_HOMES = {
    "Audit": "auditing.results",
    "BitwrightError": "errors",
    "Comparison": "evaluate.results",
    "Converted": "commands.convert",
    "Evidence": "auditing.gate",
    "Finding": "auditing.results",
    "Generation": "commands.generate",
    "Inspection": "inspecting.summary",
    "LoadedAudit": "auditing.live",
    "Manifest": "pipeline.manifest",
    "Plan": "allocate.plan",
    "Published": "commands.publish",
    "Quantized": "pipeline.quantized",
    "Reporter": "progress",
    "Score": "evaluate.results",
    "audit": "commands.audit",
    "audit_loaded": "auditing.live",
    "compare": "commands.compare",
    "convert": "commands.convert",
    "generate": "commands.generate",
    "inspect": "commands.inspect",
    "load_manifest": "pipeline.manifest",
    "load_plan": "allocate.plan",
    "plan": "commands.plan",
    "publish": "commands.publish",
    "quantize": "commands.quantize",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bitwright.backend.memory import collection_paused
    from bitwright.backend.startup import while_torch_loads

    with collection_paused(), while_torch_loads():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

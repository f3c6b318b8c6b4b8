"""Write the mmproj file, from which llama.cpp takes vision and audio towers. They stay in float."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from bitwright.formats.gguf.container import Field, GgufModel
from bitwright.formats.gguf.convert.lazy import evaluate
from bitwright.formats.gguf.convert.run import ConverterRequest
from bitwright.formats.gguf.convert.template import add_fields
from bitwright.formats.gguf.convert.trace import ConverterTrace, Tracer
from bitwright.formats.gguf.write import Listed, Spool, write_gguf
from bitwright.model.graph.roles import TOWERS
from bitwright.model.weights.loader import Weights
from bitwright.store.files import PIECE_BYTES
from bitwright.store.tensors import TORCH_DTYPES

TOWERS_FILE = "mmproj.gguf"

#: Of the converter's `general` keys, only these are kept. The others describe its temporary folder.
_KEPT_LABELS = ("general.type", "general.file_type", "general.quantization_version")


def trace_towers(tracer: Tracer) -> ConverterTrace:
    """Trace the converter on the towers, in their commonest 16-bit dtype, or in float32 if they have none."""
    dtypes = Counter(weight.dtype for weight in tracer.inventory.weights.values() if weight.role in TOWERS)
    kind = next((dtype for dtype, _ in dtypes.most_common() if dtype in ("BF16", "F16")), "F32")
    return tracer.trace_towers(ConverterRequest(towers=True, kind=kind))


def projectors_of(fields: Mapping[str, Field]) -> list[str]:
    """Return llama.cpp's names for the kinds of the towers, from the metadata of their file."""
    return [field.value for key, field in fields.items() if key.endswith("projector_type")]


def copy_towers(projector: GgufModel, path: Path) -> None:
    """Copy the mmproj file of a source that is a GGUF, from wherever it lies."""
    ((file, part),) = projector.parts.items()
    with path.open("wb") as copy:
        for start in range(0, part.size, PIECE_BYTES):
            piece = memoryview(bytearray(min(PIECE_BYTES, part.size - start)))
            projector.store.read_into(file, start, piece)
            copy.write(piece)


def write_towers(trace: ConverterTrace, weights: Weights, path: Path) -> None:
    """Compute each traced tensor from the source's weights, and write them all with the converter's settings."""

    def load(name: str) -> torch.Tensor:
        return weights.load(weights.inventory.weights[name])

    spool = path.with_suffix(".spool")
    listed = []
    for name, stored in trace.layout.tensors.items():
        kind = stored.kind or trace.request.kind
        values = evaluate(stored.node, load)
        Spool(spool).add({name: [values.to(TORCH_DTYPES[kind])]})
        listed.append(Listed(name, kind, stored.shape or (1,)))
    fields = {
        key: field for key, field in trace.fields.items() if key in _KEPT_LABELS or not key.startswith("general.")
    }
    write_gguf(path, trace.layout.architecture, lambda writer: add_fields(writer, fields), listed, spool)

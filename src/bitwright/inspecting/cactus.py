"""Inspect a Cactus conversion manifest."""

import math
from collections import Counter

from bitwright.formats.cactus.layout import DENSE_ROTATION, STOCK_GROUP, TensorFileLayout
from bitwright.formats.cactus.manifest import Row
from bitwright.inspecting.summary import Inspection, Item, problem, summarize, total
from bitwright.model.graph.roles import Role, role_of

_GROUPS = (STOCK_GROUP, 32, 64, 256)
_MATRICES = (Role.ATTENTION, Role.MLP, Role.EXPERT, Role.SHARED_EXPERT, Role.HEAD)


def inspect_cactus(all_rows: list[Row], name: str) -> Inspection:
    """Summarize a manifest's rows, and check their sizes and precisions against Cactus's file layouts."""
    rows = [row for row in all_rows if row.output_file and row.precision != "none"]
    sized = [(row, _size(row)) for row in rows]
    items = [Item(role_of(row.source_name), row.precision, math.prod(row.shape), size) for row, size in sized]
    result = summarize("Cactus conversion manifest", name, all_rows[0].adapter_family, items)
    files = Counter(row.output_file for row in rows)
    result.totals = total("bytes", sum(row.bytes for row in all_rows), sum(size for _, size in sized))
    result.problems = [
        *problem(
            "Its bytes do not follow from its shape and precision",
            (row.source_name for row, size in sized if row.bytes != size),
        ),
        *problem("Its bits are not those of its precision", (row.source_name for row in rows if _wrong_bits(row))),
        *problem(
            "The engine cannot multiply by an INT8 matrix", (row.source_name for row in rows if _int8_linear(row))
        ),
        *problem("Two tensors share a file", (file or "" for file, users in files.items() if users > 1)),
        *problem(
            "Required, but has no file", (row.source_name for row in all_rows if row.required and not row.output_file)
        ),
    ]
    quantized = [row for row in rows if row.precision.startswith("CQ")]
    result.counts = {
        "tensors": len(all_rows),
        "quantized": len(quantized),
        "calibrated": sum(row.hessian_samples > 0 for row in quantized),
        "missing_hessians": sum(row.hessian_missing_reason is not None for row in rows),
        "fallbacks": sum(row.status == "fallback" for row in rows),
        "unrecognized": sum(not row.recognized for row in all_rows),
    }
    if quantized and not result.counts["calibrated"]:
        result.notes.append("No tensor was calibrated: every one was rounded to nearest.")
    if missing := result.counts["missing_hessians"]:
        result.notes.append(f"{missing} tensors were meant for error feedback, but their Hessians are missing.")
    narrowed = sum(role_of(row.source_name) is Role.SELECTION_BIAS and row.dtype == "torch.float32" for row in rows)
    if narrowed:
        result.notes.append(
            f"{narrowed} float32 selection biases became FP16. Run `audit` on the source for the effect."
        )
    return result


def _size(row: Row) -> int:
    """Return the size of a row's file in the legal layout that has the stated size, or else in the stock one.

    A manifest does not record the group, so several layouts may be legal.
    """
    shape = tuple(row.shape)
    if row.precision.startswith("FP"):
        layouts = [TensorFileLayout(row.precision, shape)]
    elif row.precision == "INT8":
        layouts = [TensorFileLayout("INT8", shape, group) for group in (*shape[-1:], 32) if group]
    elif len(shape) == 2 and shape[1]:
        layouts = [TensorFileLayout(row.precision, shape, group) for group in _GROUPS if shape[1] % group == 0]
        if role_of(row.source_name) in (Role.EMBEDDING, Role.HEAD) or row.component == "embedding":
            layouts.insert(0, TensorFileLayout(row.precision, shape, shape[1], DENSE_ROTATION))
    else:
        layouts = []
    sizes = [layout.file_bytes for layout in layouts]
    return row.bytes if row.bytes in sizes else next(iter(sizes), 0)


def _wrong_bits(row: Row) -> bool:
    return row.bits != (None if row.precision.startswith("FP") else int(row.precision[-1]))


def _int8_linear(row: Row) -> bool:
    return row.precision == "INT8" and len(row.shape) == 2 and role_of(row.source_name) in _MATRICES

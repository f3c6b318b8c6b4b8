"""Write the files of an output that are for people: its card, its report and a ladder's chart."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.formats.base import Format
from bitwright.formats.labels import CARD_FILE, Labels
from bitwright.pipeline.quantized import Quantized
from bitwright.report.card import model_card
from bitwright.report.html.output import REPORT_FILE, output_page
from bitwright.report.html.page import render_chart
from bitwright.report.ladder import CHART_FILE, ladder_card, ladder_chart


def write_documents(
    result: Quantized, folder: Path, command: str, labels: Labels, notes: Sequence[str], target: Format
) -> None:
    """Write the report and the card of one output."""
    (folder / REPORT_FILE).write_text(output_page(result, notes), encoding="utf-8")
    (folder / CARD_FILE).write_text(model_card(result, command, labels, notes, target), encoding="utf-8")


def write_ladder_documents(
    result: Quantized, folder: Path, command: str, labels: Labels, notes: Sequence[str], target: Format
) -> None:
    """Write a ladder's one card, and its chart if any rung was measured."""
    if chart := ladder_chart(result, labels):
        (folder / CHART_FILE).write_text(render_chart(chart), encoding="utf-8")
    (folder / CARD_FILE).write_text(ladder_card(result, command, labels, notes, target), encoding="utf-8")

"""What an output holds for people to read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitwright.pipeline.output import Quantized
from bitwright.report.card import CARD_FILE, model_card
from bitwright.report.html.output import REPORT_FILE, output_page


def write_documents(result: Quantized, folder: Path, command: str, terms: Mapping[str, Any], notes: list[str]) -> None:
    (folder / REPORT_FILE).write_text(output_page(result.plan, result.manifest, notes), encoding="utf-8")
    (folder / CARD_FILE).write_text(model_card(result.plan, result.manifest, command, terms, notes), encoding="utf-8")

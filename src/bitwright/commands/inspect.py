"""`bitwright inspect`: where the bits and bytes of a checkpoint or a plan go."""

import os
from pathlib import Path
from typing import Any

from bitwright.allocate.axquant.schema import AxPlan, is_axquant
from bitwright.allocate.plan import Plan, parse_record
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST, Rows
from bitwright.formats.gguf.container import SUFFIX, GgufModel, open_either
from bitwright.formats.jang.schema import JANG_CONFIG, JangConfig
from bitwright.formats.read.config import declaration_in, mapping
from bitwright.inspecting.autoround import inspect_autoround
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.inspecting.cactus import inspect_cactus
from bitwright.inspecting.checkpoint import inspect_checkpoint
from bitwright.inspecting.gguf import inspect_gguf
from bitwright.inspecting.jang import inspect_jang
from bitwright.inspecting.plan import inspect_plan
from bitwright.inspecting.summary import Inspection, total
from bitwright.store.layout import read_checkpoint_in
from bitwright.store.locate import Location, open_file
from bitwright.textfiles import InvalidFileError, parse_json, validate


def inspect(path: Location) -> Inspection:
    """Summarize a checkpoint from its headers, or a quantizer's plan, config or manifest, and check its totals.

    Args:
        path: A folder, Hub id or URL of a checkpoint; or the path or URL of a JSON file from Bitwright, AXQuant, JANG,
            Cactus or AutoRound.
    """
    text = os.fspath(path)
    local = Path(text).expanduser()
    is_file = os.path.isfile(local) or (local.suffix.lower() == ".json" and not os.path.isdir(local))  # noqa: PTH112, PTH113
    if is_file and local.suffix.lower() != SUFFIX:
        if local.suffix == ".safetensors":
            raise BitwrightError(f"{text} is one shard. Name the folder that holds it and config.json.")
        folder, file = open_file(text)
        data = folder.read(file)
        if data is None:
            raise BitwrightError(f"There is no {text}. Check the path.")
        return _inspect_document(parse_json(data, text), local.name)
    store = open_either(path)
    if isinstance(store, GgufModel):
        return inspect_gguf(store)
    if store.exists(CONVERSION_MANIFEST):
        return _inspect_document(parse_json(store.read(CONVERSION_MANIFEST) or b"", CONVERSION_MANIFEST), store.name)
    checkpoint = read_checkpoint_in(store)
    result = inspect_checkpoint(checkpoint)
    jang = checkpoint.side_object(JANG_CONFIG)
    if jang:
        described = _inspect_document(jang, JANG_CONFIG)
        result.kind = "JANG bundle"
        result.totals += described.totals + total("bytes in the size report", described.bytes, checkpoint.nbytes)
        result.problems += described.problems
        result.notes += described.notes
    return result


def _inspect_document(value: Any, name: str) -> Inspection:
    """Summarize a JSON document. One of a known kind that breaks its schema gives a result, and raises nothing."""
    fields = mapping(value)
    block = mapping(fields.get("quantization_config")) or fields
    try:
        if is_axquant(fields):
            return inspect_axquant(validate(AxPlan, value, name))
        if fields.get("format") == "jang":
            return inspect_jang(validate(JangConfig, value, name), name)
        if isinstance(value, list) and value and "source_name" in mapping(value[0]):
            return inspect_cactus(validate(Rows, value, name).root, name)
        if fields.get("kind") == "bitwright.plan":
            return inspect_plan(parse_record(Plan, fields, name))
    except InvalidFileError as error:
        return Inspection(kind="invalid file", name=name, problems=[str(error)])
    if declaration_in(block).method == "auto-round":
        return inspect_autoround(block, name)
    raise BitwrightError(
        f"{name} is not a Bitwright or AXQuant plan, a JANG or AutoRound config, or a Cactus conversion manifest. "
        "For a checkpoint, name its folder."
    )

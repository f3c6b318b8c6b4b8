"""Copy a checkpoint with its selection biases centred, so that they survive a cast to 16 bits.

Subtracting one constant from a bias changes no choice of experts, and leaves small values, which a cast keeps apart.
"""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from bitwright.auditing.biases import Bias
from bitwright.auditing.results import Repair, Rerouting
from bitwright.errors import BitwrightError
from bitwright.formats.labels import inherited_terms
from bitwright.model.graph.selection import SelectionRule
from bitwright.progress import Reporter
from bitwright.store.adapter_files import ADAPTER_CONFIG, MLX_WEIGHTS, PEFT_WEIGHTS
from bitwright.store.floats import decode, encode
from bitwright.store.known_files import CARD_FILE, SETTINGS_FILES
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.side_files import files_beside, not_copied, public_content
from bitwright.store.staging import check_space, staged_folder
from bitwright.textfiles import write_json

REPAIR_FILE = "bitwright_repair.json"

#: What loaders read beside a checkpoint's shards: how they are quantized, a drafter, and an adapter.
_WITH_THE_WEIGHTS = (
    *("jang_config.json", "hadamard.json", "jangtq_runtime.safetensors", "mtp.safetensors"),
    *("hf_quant_config.json", "quantization_config.json", "quantize_config.json", "quant_config.json"),
    *(ADAPTER_CONFIG, PEFT_WEIGHTS, MLX_WEIGHTS),
)
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


class _Patch(NamedTuple):
    """A bias gets these bytes, once this constant has been subtracted."""

    shift: float
    data: bytes


def repair(
    checkpoint: Checkpoint,
    biases: Sequence[Bias],
    rule: SelectionRule,
    before: Rerouting | None,
    output: Path,
    reporter: Reporter,
) -> Repair:
    """Write the repaired folder. Its headers are the source's, and so are all bytes but those of the biases."""
    _check_repairable(checkpoint.require_complete(), biases, rule)
    patches = {}
    for bias in biases:
        if patch := _centred(bias, rule):
            patches[bias.name] = patch
    store = checkpoint.store
    shifts = {name: patch.shift for name, patch in patches.items()}
    record = Repair(source=store.public_name, revision=store.revision, shifts=shifts, before=before)

    extras = [file for file in store.listing() or () if file in _WITH_THE_WEIGHTS or file.endswith(".py")]
    local = checkpoint.on_disk()
    root = store.on_disk(extras).folder
    files = [CONFIG, *checkpoint.receipts, *checkpoint.shards, *local.side_files(), *_model_code(local)]
    files += [file for file in extras if file in _WITH_THE_WEIGHTS]
    files = list(dict.fromkeys(files))
    if notice := not_copied(files_beside(store, files)):
        reporter.notice(notice)
    weight_files = [file for file in files if file in checkpoint.shards or file.endswith(".safetensors")]
    patched_files = {checkpoint.tensors[name].file for name in patches}

    with staged_folder(output) as folder:
        _write_small_files(local, files, weight_files, folder)
        # Only weights are linked: an edit to a linked config would change the source's too.
        sizes_to_copy = {}
        for file in weight_files:
            if file in patched_files or not _link(root / file, folder / file):
                sizes_to_copy[file] = (root / file).stat().st_size
        check_space({output: sum(sizes_to_copy.values())})
        with reporter.stage("Copying", sum(sizes_to_copy.values())) as advance:
            for file, size in sizes_to_copy.items():
                shutil.copyfile(root / file, folder / file)
                advance(size)
        for name, patch in patches.items():
            info = checkpoint.tensors[name]
            with (folder / info.file).open("r+b") as shard:
                shard.seek(info.start)
                shard.write(patch.data)
        write_json(folder / REPAIR_FILE, record)
        store.check_unchanged()
    return record


def _write_small_files(checkpoint: Checkpoint, files: list[str], weight_files: list[str], folder: Path) -> None:
    """Make the folders of all `files`, and write those that are not weights, without anything private."""
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if file not in weight_files:
            (folder / file).write_bytes(public_content(checkpoint.store, file, files))
    # Only the card's terms are kept, since the rest may tell of the machine that trained the model.
    if terms := inherited_terms(checkpoint):
        (folder / CARD_FILE).write_text(f"---\n{yaml.safe_dump(terms)}---\n", encoding="utf-8")


def _check_repairable(checkpoint: Checkpoint, biases: Sequence[Bias], rule: SelectionRule) -> None:
    name = checkpoint.store.name
    if not biases:
        raise BitwrightError(f"{name} has no selection biases, so there is nothing to fix. Run audit without --fix.")
    if not rule.known:
        raise BitwrightError(
            f"It is not known whether a {checkpoint.config.get('model_type')!r} model routes the same once its biases "
            "are shifted, so they are left alone. Make sure that the runtime keeps them in float32."
        )
    if broken := [bias.name for bias in biases if not bias.finite]:
        raise BitwrightError(f"{broken[0]} holds NaN or infinity, which centring cannot mend. Fetch {name} again.")


def _centred(bias: Bias, rule: SelectionRule) -> _Patch | None:
    """Return the patch that centres a bias, or None if it is centred already or its dtype would round it again."""
    shift = rule.centre(bias.values)
    values = bias.values - np.float32(shift)
    data = encode(values, bias.info.dtype)
    if shift and np.array_equal(decode(data, bias.info.dtype), values):
        return _Patch(shift, data)
    return None


def _model_code(checkpoint: Checkpoint) -> list[str]:
    """Return the Python files that the configs name for a loader, and those that they import. None of them is run."""
    store = checkpoint.store
    configs = [checkpoint.config, *(checkpoint.side_object(file) or {} for file in SETTINGS_FILES)]
    # Transformers is told "module.Class", and mlx-lm "module.py".
    named = json.dumps([[config.get("auto_map"), config.get("model_file")] for config in configs])
    modules = re.findall(rb'"(\w+)\.\w+"', named.encode())
    files: list[str] = []
    while modules:
        file = f"{modules.pop().decode()}.py"
        if file not in files and store.exists(file):
            files.append(file)
            modules += _RELATIVE_IMPORT.findall(store.read(file) or b"")
    return files


def _link(source: Path, target: Path) -> bool:
    """Make a hard link, and tell whether that worked."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True

"""A copy of a checkpoint whose selection biases are centred, so that they survive a cast."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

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


def repair(
    checkpoint: Checkpoint,
    biases: Sequence[Bias],
    rule: SelectionRule,
    before: Rerouting | None,
    output: Path,
    reporter: Reporter,
) -> Repair:
    """Write the new folder. Its headers are the source's, and so are all bytes but those of the biases."""
    _check_repairable(checkpoint.require_complete(), biases, rule)
    patches = {bias.name: found for bias in biases if (found := _centred(bias, rule))}
    shifts = {name: shift for name, (shift, _) in patches.items()}
    store = checkpoint.store
    record = Repair(source=store.public_name, revision=store.revision, shifts=shifts, before=before)
    listed = [file for file in store.listing() or () if file in _WITH_THE_WEIGHTS or file.endswith(".py")]
    local = checkpoint.on_disk()
    root = store.on_disk(listed).folder
    files = [CONFIG, *checkpoint.receipts, *checkpoint.shards, *local.side_files(), *_model_code(local)]
    files = list(dict.fromkeys(files + [file for file in listed if file in _WITH_THE_WEIGHTS]))
    if notice := not_copied(files_beside(store, files)):
        reporter.notice(notice)
    touched = {checkpoint.tensors[name].file for name in patches}
    weights = [file for file in files if file in checkpoint.shards or file.endswith(".safetensors")]
    with staged_folder(output) as folder:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if file not in weights:
                (folder / file).write_bytes(public_content(local.store, file, files))
        if terms := inherited_terms(local):  # the rest of a card may tell of the machine that trained the model
            (folder / CARD_FILE).write_text(f"---\n{yaml.safe_dump(terms)}---\n", encoding="utf-8")
        # Only weights are linked: an edit to a linked config would change the source's too.
        linked = {file for file in weights if file not in touched and _link(root / file, folder / file)}
        copied = {file: (root / file).stat().st_size for file in weights if file not in linked}
        check_space({output: sum(copied.values())})
        with reporter.stage("Copying", sum(copied.values())) as advance:
            for file, size in copied.items():
                shutil.copyfile(root / file, folder / file)
                advance(size)
        for name, (_, data) in patches.items():
            info = checkpoint.tensors[name]
            with (folder / info.file).open("r+b") as shard:
                shard.seek(info.start)
                shard.write(data)
        write_json(folder / REPAIR_FILE, record)
        store.check_unchanged()
    return record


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


def _centred(bias: Bias, rule: SelectionRule) -> tuple[float, bytes] | None:
    """The constant and the new bytes. None if the bias is centred already, or is 16-bit and would be rounded again."""
    shift = rule.centre(bias.values)
    values = bias.values - np.float32(shift)
    data = encode(values, bias.info.dtype)
    return (shift, data) if shift and np.array_equal(decode(data, bias.info.dtype), values) else None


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
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True

"""Logits from the formats' real loaders.

Transformers' quantized loaders and vMLX patch their libraries for the whole process, so they run in one of their own:
`python loaders.py LOADER FOLDER...` leaves a `logits.pt` in each folder.
"""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import tiny
import torch


def _call(model, ids, images=None):
    import mlx.core as mx

    inputs = {name: mx.array(value.numpy()) for name, value in (images or {}).items() if "type_ids" not in name}
    output = model(mx.array(ids.numpy()), **inputs)
    return torch.from_numpy(np.array(getattr(output, "logits", output).astype(mx.float32)))


def mlx_logits(folder, ids=tiny.IDS):
    from mlx_lm.utils import load_model

    return _call(load_model(folder)[0], ids)


def _call_vlm(model, ids, images=None):
    from mlx_vlm.models.cache import make_prompt_cache

    def run(row, **inputs):
        return model(
            row, **{"pixel_values": None, "mask": None, "cache": make_prompt_cache(model.language_model)} | inputs
        )

    return torch.cat([_call(run, row[None], images) for row in ids])


def vlm_logits(folder, ids=tiny.IDS, images=None):
    from mlx_vlm.utils import load_model

    return _call_vlm(load_model(folder), ids, images)


def vmlx(folder):
    from vmlx_engine.utils import jang_loader

    if "vision_config" in tiny.config(folder):
        return _call_vlm(jang_loader.load_jang_vlm_model(str(folder))[0], tiny.IDS)
    return _call(jang_loader.load_jang_model(str(folder))[0], tiny.IDS)


@torch.no_grad()
def transformers(folder):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    loader = AutoModelForImageTextToText if "vision_config" in tiny.config(folder) else AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values()), report
    if any("Transformers needs dtype" in card.read_text() for card in folder.glob("README.md")):
        model.hf_quantizer.compressor.decompress_model(model)
        torch.nn.Module.float(model)
    return model(tiny.IDS).logits.float()


def run_apart(loader, folders):
    """vMLX 1.6.81 cannot run any quantized experts with mlx-lm 0.32, so `make test` gives it 0.31.3 in a folder."""
    own = {"PYTHONPATH": str(Path(sys.prefix, loader.__name__))}
    command = [sys.executable, __file__, loader.__name__, *map(str, folders)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | own)


def result_of(folder):
    found = torch.load(folder / "logits.pt")
    assert not isinstance(found, str), found
    return found


if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        try:
            result = globals()[sys.argv[1]](path)
        except Exception:  # noqa: BLE001 - reported by the test of that folder
            result = traceback.format_exc()[-1500:]
        torch.save(result, path / "logits.pt")

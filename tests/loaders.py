"""Logits from the formats' real loaders.

Transformers' quantized loaders and vMLX patch their libraries for the whole process, so they run in a `Subprocess`.
"""

import gc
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
    """Return a folder's logits from mlx-lm."""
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
    """Return a folder's logits from mlx-vlm."""
    from mlx_vlm.utils import load_model

    return _call_vlm(load_model(folder), ids, images)


def vmlx(folder):
    """Return a JANG bundle's logits from vMLX."""
    from vmlx_engine.utils import jang_loader

    if "vision_config" in tiny.config(folder):
        return _call_vlm(jang_loader.load_jang_vlm_model(str(folder))[0], tiny.IDS)
    return _call(jang_loader.load_jang_model(str(folder))[0], tiny.IDS)


@torch.no_grad()
def transformers(folder):
    """Return a folder's logits from Transformers, which must find a place for every tensor."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    loader = AutoModelForImageTextToText if "vision_config" in tiny.config(folder) else AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values()), report
    if any("Transformers needs dtype" in card.read_text() for card in folder.glob("README.md")):
        model.hf_quantizer.compressor.decompress_model(model)
        torch.nn.Module.float(model)
    return model(tiny.IDS).logits.float()


class Subprocess:
    """Runs one of the loaders above in a process of its own, which starts at the first use and serves every folder."""

    def __init__(self, loader):
        self._name = loader.__name__
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.terminate()
            self._process.communicate()

    def outcome(self, folder):
        """Return the folder's logits, or the end of the traceback if the loader fails."""
        saved = _logits_file(folder)
        if not saved.exists():
            self._process = self._process or self._start()
            print(folder, file=self._process.stdin, flush=True)
            assert self._process.stdout.readline(), f"The process of {self._name} has ended."
        return torch.load(saved)

    def logits(self, folder):
        """Return the folder's logits, and fail if the loader does."""
        found = self.outcome(folder)
        assert not isinstance(found, str), found
        return found

    def _start(self):
        # vMLX 1.6.81 cannot run quantized experts with mlx-lm 0.32, so the Makefile puts 0.31.3 in a folder for it.
        environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, self._name))}
        command = [sys.executable, __file__, self._name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def _logits_file(folder):
    """Return a path beside the folder, so that an edited copy of the folder does not inherit the logits."""
    return folder.with_name(f"{folder.name}.logits.pt")


def _serve(loader):
    """Read a folder from each line of the input, save its logits, and answer with a line."""
    gc.set_threshold(700, 10, 100)  # a full collection visits all of torch
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the loaders print too
    for line in sys.stdin:
        folder = Path(line.removesuffix("\n"))
        try:
            result = loader(folder)
        except Exception:  # noqa: BLE001 - reported by the test of that folder
            result = traceback.format_exc()[-1500:]
        torch.save(result, _logits_file(folder))
        print("done", file=answers, flush=True)


if __name__ == "__main__":
    _serve(globals()[sys.argv[1]])

"""Run the product: its command line, and its own reader."""

import json
import os

import tiny
import torch
from typer.testing import CliRunner

from bitwright.backend.resources import Resources
from bitwright.cli.main import app
from bitwright.evaluate.divergence import trace
from bitwright.evaluate.serving import round_as_served
from bitwright.formats.read.model import open_model
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter


class Listener(Reporter):
    """A reporter that records the titles of the stages and the notices."""

    def __init__(self):
        self.stages = []
        self.notices = []

    def stage(self, title, total):
        self.stages.append(title)
        return super().stage(title, total)

    def notice(self, message):
        self.notices.append(message)


def cli(*arguments, code=0):
    """Run the command line in this process, check its exit code, and return its result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def cli_json(*arguments, code=0):
    """Run the command line with `--json`, and return what it prints."""
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def open_source(folder, max_memory=None):
    return Source(folder, Reporter(), Resources.of("cpu", max_memory))


def block_model(folder):
    return BlockModel(Weights(open_model(folder)))


def decoded(folder, name):
    """Return one weight of a folder as the product's reader decodes it, in float32."""
    weights = block_model(folder).weights
    return weights.load(weights.inventory.weights[name]).float()


@torch.no_grad()
def logits(folder, ids=tiny.IDS, *, rounds_for_experts=True):
    """Return a folder's logits from the product's reader, with activations rounded as a runtime would."""
    model = block_model(folder)
    round_as_served(model, model.weights.source)
    if not rounds_for_experts:
        for experts in model.experts.values():
            experts.taps.clear()
    (run,) = trace(model, ids, lambda _: None)
    with model.loaded("head"):
        return model.head(run.features)[1]


def parts(manifest):
    """Return the stored parts of all the manifest's tensors."""
    return [part for tensor in manifest.tensors for part in tensor.parts]


def folder_bytes(folder):
    """Return the size of a folder's files, while a running job may be deleting some."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(f"{parent}/{name}").st_size  # noqa: PTH116
            except FileNotFoundError:
                continue
    return total

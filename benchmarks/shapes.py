"""The shapes of two common models, and the launches in which a GPU would round them."""

from collections.abc import Iterator
from pathlib import Path

import torch

from bitwright.backend.device import Cuda
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import Scheme
from bitwright.measure.metrics import expert_runs
from bitwright.measure.statistics import row_tiles
from bitwright.model.binding import take_inventory
from bitwright.model.graph import graph_of
from bitwright.model.inventory import Inventory
from bitwright.round.bundles import bundled
from bitwright.round.launches import Problem, solve_all
from bitwright.round.tasks import Task
from bitwright.solver.grid import Rounded
from bitwright.solver.groups import GroupMetric
from bitwright.solver.rows import RowMetric, block_rows
from bitwright.store.header import TensorInfo

_QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_attention_heads": 32, "tie_word_embeddings": False}
SHAPES = {
    "Qwen3-8B": _QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
}


def inventory_of(config: dict) -> Inventory:
    return take_inventory(config, {name: TensorInfo("BF16", shape) for name, shape in graph_of(config).shapes.items()})


def launches(config: dict, memory: int) -> Iterator[tuple[int, int]]:
    """The rows and columns of each call of the solver at one width. The real scheduling runs, on empty tensors."""
    inventory, batches, calls = inventory_of(config), Cuda().largest_batches(memory), []

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    class Counting(Scalar):
        def search(self, W, outer, **_settings):
            calls.append((W.shape[0] * W.shape[1], W.shape[2]))
            return Rounded(W, W[..., :1], W[..., :1]), W[..., 0]

    def problems(task: Task) -> Iterator[Problem]:
        site, count = inventory.sites()[task.site], task.experts.stop - task.experts.start
        metric = GroupMetric.diagonal(empty(count, site[0].shape[-1]))
        for weight in site:
            W = empty(count, *weight.shape[-2:])
            tiles = [
                RowMetric(empty(n, dtype=torch.long), block_rows(n), empty(n, n), empty(n)) for n in row_tiles(weight)
            ]
            yield Problem(
                codec, W.shape, metric, tiles, lambda rows, W=W: (W[:, rows], W[:, rows, :0]), lambda *_: None
            )

    codec, tasks = Counting(4, 64, torch.bfloat16), []
    for name, site in inventory.sites().items():
        schemes = {weight.name: (Scheme(4, 64),) for weight in site}
        tasks += [Task(name, run, schemes, Path(name)) for run in expert_runs(site[0], batches.elements)]
    for _, bundle in bundled(inventory, tasks, batches.room, lambda _: 0):
        solve_all([problem for task in bundle for problem in problems(task)], batches, 0, 0)
    yield from calls

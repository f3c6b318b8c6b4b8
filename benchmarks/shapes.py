"""The shapes of two common models, and the launches in which a GPU would round them."""

from collections.abc import Iterator
from pathlib import Path

import torch

from bitwright.backend.device import Cuda
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import Scheme
from bitwright.measure.hessians import expert_ranges, row_tiles
from bitwright.model.graph.trace import graph_of
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.round.batching import Problem, bundled, plan_launches
from bitwright.round.tasks import Task
from bitwright.solver.gptq import quantize_row_blocks
from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL, OutputLDL, block_rows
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
    """Yield the rows and columns of each call of the solver at one width.

    The product's own scheduling runs, on meta tensors.
    """
    inventory, batches, calls = inventory_of(config), Cuda().largest_batches(memory), []

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    class Counting(Scalar):
        def search(self, W, outer, *_rest, **_settings):
            calls.append((W.shape[0] * W.shape[1], W.shape[2]))
            return QuantizedTensor(W, W[..., :1], W[..., :1]), W[..., 0]

    def problems(task: Task) -> Iterator[Problem]:
        input_group, count = inventory.input_groups()[task.input_group], task.experts.stop - task.experts.start
        metric = BlockLDL.diagonal(empty(count, input_group[0].shape[-1]))
        for weight in input_group:
            W = empty(count, *weight.shape[-2:])
            tiles = [
                OutputLDL(empty(n, dtype=torch.long), block_rows(n), empty(n, n), empty(n)) for n in row_tiles(weight)
            ]
            yield Problem(codec, W, W[..., :0], metric, tiles)

    codec, tasks = Counting(4, 64, torch.bfloat16), []
    for name, input_group in inventory.input_groups().items():
        schemes = {weight.name: (Scheme(4, 64),) for weight in input_group}
        tasks += [Task(name, run, schemes, Path(name)) for run in expert_ranges(input_group[0], batches.elements)]
    for _, bundle in bundled(inventory, tasks, batches.room, lambda _: 0):
        for launch in plan_launches([problem for task in bundle for problem in problems(task)], batches):
            W = launch.join(piece.problem.W[:, piece.rows] for piece in launch.pieces)
            if launch.tiles:
                quantize_row_blocks(W, launch.tiles, codec.search, launch.outer_scales())
            else:
                codec.search(W, launch.outer_scales())
    yield from calls

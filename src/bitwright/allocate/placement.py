"""Choose types and places together, for llama.cpp on a GPU beside a host with more memory.

The cache and all that is dense go to the GPU. Routed experts go there too while there is room, and the others stay on
the host. llama.cpp's `--n-cpu-moe N` keeps those of the first N layers there, so a placement is that one number.

For each N, each side is a knapsack with its own budget. A token reads all the dense weights but few of the experts, and
the host's memory is much slower. So each byte is also charged for the time that it adds to a token.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from bitwright.allocate.axquant.schema import KvCache
from bitwright.allocate.cache import Setup, first_sound_setup, plan_memory
from bitwright.allocate.knapsack import Option, Options, choose, greedy
from bitwright.allocate.plan import HostPlan, MemoryPlan, PlannedTensor
from bitwright.allocate.speed import DEAREST
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.sizes import format_size

#: A byte from the host takes about as long as so many from the GPU: two channels of DDR5 against a desktop's card.
HOST_SLOWNESS = 10
#: For speed, the loss may rise by the factor `DEAREST`, and by so many nats besides, which no use would show.
UNNOTICED_LOSS = 0.001
#: The charges that are tried for a token's whole time, in units of the loss that may be added. They ascend.
_CHARGES = (1, 2, 4, 8, 16)
#: To read a prompt, llama.cpp copies one stack at a time to the GPU. A stack may be so many times the average one.
_LARGEST_STACK = 2
#: The bytes of a weight in Q8_0.
_EIGHT_BITS = 34 / 32


class Side(Enum):
    """Where llama.cpp holds a weight."""

    GPU = auto()
    HOST = auto()
    #: A tied embedding is looked up on the host, and has a copy on the GPU as the head.
    BOTH = auto()
    #: A multi-token-prediction block is loaded only for drafting.
    NEITHER = auto()


class Memories(NamedTuple):
    """The bytes of the GPU and of the host, and the context that the GPU's cache must hold."""

    gpu: int
    host: int
    context: int


def side_of(inventory: Inventory, weight: Weight, host_layers: int) -> Side:
    """Return where a weight is if the experts of the first `host_layers` layers are on the host."""
    if weight.role is Role.MTP:
        return Side.NEITHER
    if weight.is_table:
        return Side.BOTH if inventory.tied and weight.name == inventory.graph.embedding else Side.HOST
    is_host_expert = weight.role is Role.EXPERT and (weight.layer or 0) < host_layers
    return Side.HOST if is_host_expert else Side.GPU


def _read_share(inventory: Inventory, weight: Weight, side: Side) -> float:
    """Return the share of a weight that one token reads. A row of an embedding counts as nothing."""
    if side is Side.NEITHER or (weight.is_table and side is Side.HOST):
        return 0.0
    return inventory.top_k / inventory.experts if weight.role is Role.EXPERT else 1.0


def _placements(inventory: Inventory) -> list[int]:
    """List each N that places the experts in another way, from all on the GPU to all on the host."""
    return [0, *(layer + 1 for layer in sorted(inventory.graph.experts))]


def _host_buffers(inventory: Inventory, setup: Setup, context: int) -> int:
    """Estimate what the host needs beside its weights: the logits, and a batch's mask and hidden states."""
    states = (2 * inventory.top_k + 4) * inventory.hidden
    return 4 * (inventory.vocabulary + min(setup.batch, context) * (context + states))


def _sound_setup(target: Format, memories: Memories, dense_bytes: int, staged: int) -> Setup:
    """Return the cache and the batch for a GPU that must also hold these dense weights and a `staged` stack."""
    inventory = target.inventory
    dense = sum(w.parameters for w in inventory.weights.values() if side_of(inventory, w, inventory.layers) is Side.GPU)
    return first_sound_setup(target, memories.gpu, memories.context, dense_bytes + staged, dense)


class Planner:
    """Chooses each unit's scheme and the placement, within two memories."""

    def __init__(self, target: Format, units: Sequence[Unit], memories: Memories) -> None:
        inventory = target.inventory
        if not inventory.graph.experts:
            raise BitwrightError(
                "--host-memory puts routed experts on the host, and this model has none. Drop it, and give --fit the "
                "memory that will hold the model."
            )
        self._inventory = inventory
        self._units = units
        self._memories = memories
        self._sizes = [[unit.nbytes(target, scheme) for scheme in unit.schemes] for unit in units]
        stacks = [(unit, sizes) for unit, sizes in zip(units, self._sizes, strict=True) if unit.weights[0].stacked]
        average = min(_EIGHT_BITS, _LARGEST_STACK * (memories.gpu + memories.host) / target.parameters)
        #: The GPU keeps room for a stack of so many bytes, which no stack on the host may exceed.
        self._staged = max(max(min(sizes), int(average * _parameters(unit))) for unit, sizes in stacks)
        dense_bytes = self._least_bytes(self._on(inventory.layers, Side.GPU, Side.BOTH))
        self._setup = _sound_setup(target, memories, dense_bytes, self._staged)
        self._placements = [layers for layers in _placements(inventory) if min(self._spare(layers)) >= 0]
        if not self._placements:
            raise self._too_small()

    def choose(self, options: Options, *, weighs_speed: bool) -> list[int]:
        """Return the index of each unit's option: the least loss, or else the fastest that loses hardly more."""
        chosen, layers = self._best(options, 0.0)
        least_loss = _loss(options, chosen)
        allowance = (DEAREST - 1) * least_loss + UNNOTICED_LOSS
        time = sum(self._time(unit, layers) * options[unit][index][0] for unit, index in enumerate(chosen))
        for charge in _CHARGES if weighs_speed else ():
            faster, _ = self._best(options, charge * allowance / time)
            if _loss(options, faster) > least_loss + allowance:
                break
            chosen = faster
        return chosen

    def _best(self, options: Options, charge: float) -> tuple[list[int], int]:
        """Return the choice and the placement with the least sum of the loss and of `charge` times a token's time."""
        layers = min(self._placements, key=lambda layers: self._fill(options, charge, layers, is_exact=False)[1])
        return self._fill(options, charge, layers, is_exact=True)[0], layers

    def _fill(self, options: Options, charge: float, layers: int, *, is_exact: bool) -> tuple[list[int], float]:
        """Solve both sides' knapsacks for one placement, and return the choice with its charged loss."""
        chosen = [0] * len(self._units)
        total = 0.0
        gpu_room, host_room = self._room(layers)
        host_units = self._on(layers, Side.HOST)
        # A tied embedding is on both sides. The GPU's knapsack chooses its type, but the host must hold a copy too.
        most_shared = host_room - self._least_bytes(host_units)
        for units, is_gpu in ((self._on(layers, Side.GPU, Side.BOTH), True), (host_units, False)):
            allowed = [self._allowed(unit, layers, most_shared) for unit in units]
            charged: list[list[Option]] = []
            for unit, indices in zip(units, allowed, strict=True):
                per_byte = charge * self._time(unit, layers)
                charged.append([(size, loss + per_byte * size) for size, loss in (options[unit][i] for i in indices)])
            room = gpu_room if is_gpu else host_room
            picks = choose(charged, room) if is_exact else greedy(charged, room)[0]
            for unit, indices, pick in zip(units, allowed, picks, strict=True):
                chosen[unit] = indices[pick]
            total += _loss(charged, picks)
            host_room -= sum(self._sizes[unit][chosen[unit]] for unit in self._on(layers, Side.BOTH))
        return chosen, total

    def _allowed(self, unit: int, layers: int, most_shared: int) -> list[int]:
        """List the indices of a unit's options that its side can take. Float is left out, since it only costs time."""
        side = self._side(unit, layers)
        sizes = self._sizes[unit]
        most = max(sizes)
        if side is Side.BOTH:
            most = most_shared
        elif side is Side.HOST and self._units[unit].weights[0].stacked:
            most = self._staged
        schemes = self._units[unit].schemes
        return [i for i, size in enumerate(sizes) if size == min(sizes) or (size <= most and schemes[i] != FLOAT)]

    def _time(self, unit: int, layers: int) -> float:
        """Return the time that a byte of a unit adds to a token, in bytes from the GPU."""
        side = self._side(unit, layers)
        share = _read_share(self._inventory, self._units[unit].weights[0], side)
        return share * HOST_SLOWNESS if side is Side.HOST else share

    def _side(self, unit: int, layers: int) -> Side:
        return side_of(self._inventory, self._units[unit].weights[0], layers)

    def _on(self, layers: int, *sides: Side) -> list[int]:
        return [unit for unit in range(len(self._units)) if self._side(unit, layers) in sides]

    def _least_bytes(self, units: Iterable[int]) -> int:
        return sum(min(self._sizes[unit]) for unit in units)

    def _room(self, layers: int) -> tuple[int, int]:
        """Return the bytes that the weights may take on the GPU and on the host."""
        gpu, host, context = self._memories
        staged = self._staged if layers else 0
        return gpu - self._setup.nbytes - staged, host - _host_buffers(self._inventory, self._setup, context)

    def _spare(self, layers: int) -> tuple[int, int]:
        """Return what the smallest schemes leave of each side's room, which is negative where they do not fit."""
        gpu_room, host_room = self._room(layers)
        on_gpu = self._least_bytes(self._on(layers, Side.GPU, Side.BOTH))
        on_host = self._least_bytes(self._on(layers, Side.HOST, Side.BOTH))
        return gpu_room - on_gpu, host_room - on_host

    def _too_small(self) -> BitwrightError:
        gpu, host, _ = self._memories
        spares = [self._spare(layers) for layers in _placements(self._inventory)]
        host_spares = [host_spare for gpu_spare, host_spare in spares if gpu_spare >= 0]
        if not host_spares:
            needed = gpu - spares[-1][0]
            return BitwrightError(
                f"The GPU needs about {format_size(needed, up=True)} for the dense weights, the cache and the buffers, "
                f"and --fit is {format_size(gpu)}. Ask for a shorter --context, or a larger --fit."
            )
        return BitwrightError(
            f"Even in the smallest types, the host needs about {format_size(host - max(host_spares), up=True)} for "
            f"what the GPU has no room for, and --host-memory is {format_size(host)}. Give more of either memory."
        )


def _parameters(unit: Unit) -> int:
    return sum(weight.parameters for weight in unit.weights)


def _loss(options: Options, chosen: Sequence[int]) -> float:
    return sum(of_unit[index][1] for of_unit, index in zip(options, chosen, strict=True))


def place(target: Format, tensors: Sequence[PlannedTensor], memories: Memories) -> tuple[MemoryPlan, KvCache]:
    """Plan the cache and the placement for tensors whose types are fixed: as many experts on the GPU as fit there."""
    inventory = target.inventory
    nbytes = {inventory.weights[tensor.name]: tensor.bytes for tensor in tensors}

    def on_gpu(layers: int) -> tuple[int, int]:
        """Return the bytes of the GPU's weights, and of the largest stack that it takes from the host."""
        staged = [size for w, size in nbytes.items() if w.stacked and side_of(inventory, w, layers) is Side.HOST]
        return _held(inventory, nbytes, layers, Side.GPU), max(staged, default=0)

    placements = _placements(inventory)
    setup = _sound_setup(target, memories, *min(map(on_gpu, placements), key=sum))
    layers = next((n for n in placements if sum(on_gpu(n)) + setup.nbytes <= memories.gpu), placements[-1])
    gpu_bytes, staged = on_gpu(layers)
    host = HostPlan(
        memory_bytes=memories.host,
        expert_layers=layers,
        weight_bytes=_held(inventory, nbytes, layers, Side.HOST),
        buffer_bytes=_host_buffers(inventory, setup, memories.context),
        read_bytes=_read(inventory, nbytes, layers, Side.HOST),
        gpu_weight_bytes=gpu_bytes,
        gpu_read_bytes=_read(inventory, nbytes, layers, Side.GPU, Side.BOTH),
    )
    memory, cache = plan_memory(target, memories.gpu, memories.context, gpu_bytes + staged)
    # Repacked experts would be held twice beside the mapped file, and a GPU could not read a prompt with them.
    command = f"{memory.command} -ngl 999 --n-cpu-moe {layers} --no-repack"
    changes = {"buffer_bytes": memory.buffer_bytes + staged, "command": command, "host": host}
    return memory.model_copy(update=changes), cache


def _held(inventory: Inventory, nbytes: Mapping[Weight, int], layers: int, side: Side) -> int:
    return sum(size for weight, size in nbytes.items() if side_of(inventory, weight, layers) in (side, Side.BOTH))


def _read(inventory: Inventory, nbytes: Mapping[Weight, int], layers: int, *sides: Side) -> int:
    places = ((weight, size, side_of(inventory, weight, layers)) for weight, size in nbytes.items())
    return round(sum(size * _read_share(inventory, weight, side) for weight, size, side in places if side in sides))

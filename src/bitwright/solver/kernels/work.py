"""What a kernel is given."""

from typing import Any, NamedTuple

from torch import Tensor

from bitwright.solver.kernels.lanes import Lanes, Pointer

#: What to do with each group: search a grid on the diagonal alone; search it and round with feedback; or improve it.
NEAREST, SWEEP, DESCENT = 0, 1, 2
#: How many arrays of [group, LANES] each program has to itself.
SCRATCH = 5


class Work(NamedTuple):
    """Pointers, then integers, then floats. Columns are in the order of rounding, and rows a multiple of `LANES`."""

    #: [matrices, columns, rows]: the weights, their errors and their levels.
    W: Pointer
    E: Pointer
    levels: Pointer
    #: [matrices, panel, rows]: the panel's weights, with what they take of the errors outside it.
    targets: Pointer
    #: [matrices, groups, 4, rows]: scale, bias, and the units of which a nested grid's are multiples.
    grids: Pointer
    #: [matrices, rows]
    loss: Pointer
    #: [matrices, columns]
    pivots: Pointer
    #: [matrices, columns, group]: feedback within each group.
    feedback: Pointer
    #: The fields of a `Coupling`.
    shift: Pointer
    blocks: Pointer
    totals: Pointer
    #: [start_count, 2] and [trial_count, 2]: see `Grid.starts` and `Grid.trials`.
    starts: Pointer
    trials: Pointer
    #: [level_count, 2]: each uneven level, and the boundary below it.
    codebook: Pointer
    scratch: Pointer

    step: int
    rows: int
    columns: int
    panel: int
    group: int
    start_count: int
    trial_count: int
    level_count: int
    #: Whether the bias is free, whether a negative scale gives another grid, and whether the grid is nested.
    free: int
    mirrors: int
    nested: int

    top: float
    #: The level that a bias which is not free takes to zero. With a free one, the middle.
    centre: float
    #: A stored float is a multiple of `epsilon` times its binade, and of `least`.
    epsilon: float
    least: float
    #: The range of a stored float, or of a nested grid's integers.
    lowest: float
    highest: float


class Group(NamedTuple):
    """One group of columns, for `LANES` rows."""

    #: Scratch [group, LANES]: the values aimed at, the chosen levels, the errors, and two to spare.
    t: Pointer
    q: Pointer
    e: Pointer
    x: Pointer
    y: Pointer
    #: [group]
    pivots: Pointer
    #: [group, group]
    feedback: Pointer
    H: Pointer
    #: The sum of H.
    total: Pointer
    #: Of a nested grid's scales and biases.
    scale_unit: Lanes
    bias_unit: Lanes


def addressed(work: Any) -> Any:
    """With each tensor's address in its place. The caller keeps the tensors alive."""
    return type(work)(*map(_plain, work, type(work).__annotations__.values()))


def _plain(value: Any, kind: Any) -> Any:
    if not isinstance(value, Tensor):
        return kind(value)
    assert value.is_contiguous() and value.element_size() == 4
    return value.data_ptr() // 4

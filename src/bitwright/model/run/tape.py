"""What a model's forward pass does around its blocks, recorded so that it can be replayed a stage at a time.

The model's own code runs once for each chunk of text, with relays for its blocks. Whatever follows from a lookup or
from a block's output is a variable, and each operation on one is a step. All else, such as masks, is constant. So any
state may pass between blocks: several residual streams, shared keys and values, an input for each layer.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitwright.model.graph.provenance import containers, leaves, mapped

#: The stage before the first block. Stage n is block n with the steps before it. The last leads to the head.
ENTRY = -1

#: The values of variables.
State = dict[int, Tensor]
#: An argument's position or keyword, and which of its tensors. Another argument, such as a mask, may come and go.
Place = tuple[int | str, int]


def placed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Place, Tensor]:
    """Return the tensors among a call's arguments, by their places."""
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {(key, index): tensor for key, value in arguments for index, tensor in enumerate(leaves(value))}


@dataclass(frozen=True)
class _Output:
    """One of a block's outputs, which may have the shape of one of its inputs, or be that very input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    like: Place | None
    same: bool


@dataclass(frozen=True)
class Returns:
    """The form of what a block returns, and of what it leaves in the containers that it was given."""

    form: Any

    @classmethod
    def of(cls, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[Place, Tensor]) -> "Returns":
        """Describe what a block returned. `given` holds the tensors among its arguments from before it ran."""

        def described(output: Tensor) -> _Output:
            same = [at for at, tensor in given.items() if tensor is output and output is not leaves(result)[0]]
            like = same or [at for at, tensor in given.items() if tensor.shape == output.shape]
            return _Output(tuple(output.shape), output.dtype, like[0] if like else None, bool(same))

        return cls(mapped(described, (result, containers(args, kwargs))))

    def imitate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor | None]]:
        """Return a result of this form whose values mean nothing, and fill the containers likewise.

        Also returns each tensor that was made for them, or None where an argument is only passed on.
        """
        given = placed(args, kwargs)
        made: list[Tensor | None] = []
        hidden = next(iter(given.values()))

        def stand_in(output: _Output) -> Tensor | None:
            like = given[output.like] if output.like and output.like in given else None
            make = hidden.new_empty if output.dtype.is_floating_point else hidden.new_zeros
            new = None if output.same else make(output.shape if like is None else like.shape, dtype=output.dtype)
            made.append(new)
            return like if new is None else new

        result, filled = mapped(stand_in, self.form, _Output)
        for container, content in zip(containers(args, kwargs), filled, strict=True):
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)
        return result, made


@dataclass(frozen=True)
class _Name:
    """A variable's number, or a parameter's name."""

    key: Any


@dataclass(frozen=True)
class _Step:
    #: A function, or the name of a module.
    function: Callable[..., Any] | str
    arguments: Any
    outputs: list[int | None]
    in_place: bool = False


@dataclass
class Stage:
    """The recorded steps up to and including one block, or up to the head or the logits."""

    steps: list[_Step] = field(default_factory=list)
    #: The variables of earlier stages that it needs.
    reads: set[int] = field(default_factory=set)
    #: The variables that it computes and that are live after it.
    gives: set[int] = field(default_factory=set)
    #: Its result, and all the variables that later stages need from it or from before it.
    live: set[int] = field(default_factory=set)
    #: Its hidden state, the head's input, or the logits.
    result: int | None = None

    def run(self, model: nn.Module, state: State) -> State:
        """Replay the steps on a state, and return the variables that the stage gives."""
        values = dict(state)

        def value(name: _Name) -> Tensor:
            return model.get_parameter(name.key) if isinstance(name.key, str) else values[name.key]

        for step in self.steps:
            if isinstance(step.function, str):  # This is a block, which may overwrite its input.
                args, kwargs = mapped(lambda name: value(name).clone(), step.arguments, _Name)
                result = model.get_submodule(step.function)(*args, **kwargs), containers(args, kwargs)
            else:
                args, kwargs = mapped(value, step.arguments, _Name)
                if step.in_place:
                    args = args[0].clone(), *args[1:]
                returned = step.function(*args, **kwargs)
                result = args[0] if step.in_place else returned
            values |= {key: new for key, new in zip(step.outputs, leaves(result), strict=True) if key is not None}
        return {key: values[key] for key in sorted(self.gives)}


class Recorder(TorchFunctionMode):
    """Records each torch operation on a variable as a step, while the model's forward pass runs."""

    def __init__(self, model: nn.Module, tables: Collection[str], constants: list[Tensor]) -> None:
        """`constants` are those of earlier recordings, and are used again where they are equal."""
        super().__init__()
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}
        self._tables = {id(model.get_parameter(name)) for name in tables}
        self._constants = constants
        #: By a tensor's id and version: that tensor, and the constant that stands for it.
        self._met: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._count = 0
        self._steps: list[_Step] = []
        self._stages: dict[int, Stage] = {}

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        looks_up = name == "embedding" and id(args[1]) in self._tables
        if not any(hasattr(tensor, "variable") or id(tensor) in self._tables for tensor in leaves((args, kwargs))):
            return func(*args, **kwargs)
        in_place = name in ("__setitem__", "__iadd__", "__imul__") or (name.endswith("_") and not name.endswith("__"))
        arguments = mapped(self._named, (args, kwargs))
        result = args[1].new_zeros(*args[0].shape, args[1].shape[1]) if looks_up else func(*args, **kwargs)
        if in_place or (leaves(result) and not (args and result is args[0])):
            outputs = [self._new(tensor) for tensor in leaves(args[0] if in_place else result)]
            self._steps.append(_Step(func, arguments, list(outputs), in_place))
        return result

    def block(self, layer: int, name: str, returns: Returns, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a block: record its call as the last step of a stage, and imitate its result."""
        with torch._C.DisableTorchFunction():
            if ENTRY not in self._stages:
                self.end(ENTRY, leaves((args, kwargs))[0])
            arguments = mapped(self._named, (args, kwargs))
            result, made = returns.imitate(args, kwargs)
            self._steps.append(_Step(name, arguments, [None if new is None else self._new(new) for new in made]))
            self.end(layer, leaves(result)[0])
        return result

    def end(self, stage: int, result: Tensor) -> None:
        """Make a stage of the steps that were recorded since the last one."""
        self._stages[stage] = Stage(self._steps, result=getattr(result, "variable", None))
        self._steps = []

    def fresh(self, like: Tensor, width: int) -> Tensor:
        """Return a variable that no step computes, shaped as `like` is but for its width."""
        with torch._C.DisableTorchFunction():
            tensor = like.new_zeros(*like.shape[:-1], width)
        self._new(tensor)
        return tensor

    def finish(self, last: int) -> dict[int, Stage]:
        """Return every stage up to `last`, without the steps that nothing needs. It works from the end back."""
        stages = {index: self._stages.get(index, Stage()) for index in range(ENTRY, last + 1)}
        live: set[int] = set()
        for stage in reversed(stages.values()):
            stage.live = live if stage.result is None else live | {stage.result}
            needed = set(stage.live)
            computed: set[int | None] = set()
            kept = []
            for step in reversed(stage.steps):
                if needed.intersection(step.outputs):
                    read = {name.key for name in leaves(step.arguments, _Name) if isinstance(name.key, int)}
                    needed |= read
                    stage.reads |= read
                    computed.update(step.outputs)
                    kept.append(step)
            stage.steps = kept[::-1]
            stage.reads = stage.reads - computed
            stage.gives = stage.live & computed
            live = needed - computed
        return stages

    def _new(self, tensor: Tensor) -> int:
        self._count += 1
        tensor.variable = self._count  # type: ignore[attr-defined]
        return self._count

    def _named(self, tensor: Tensor) -> _Name | Tensor:
        """Return what stands for a tensor in a step: the name of a variable or a parameter, or else a constant."""
        if key := getattr(tensor, "variable", None) or self._names.get(id(tensor)):
            return _Name(key)
        identity = id(tensor), tensor._version
        if identity not in self._met:
            self._met[identity] = tensor, self._constant(tensor)  # The tensor is kept so that its id is not reused.
        return self._met[identity][1]

    def _constant(self, tensor: Tensor) -> Tensor:
        for constant in self._constants:
            if _kind(constant) == _kind(tensor) and constant.equal(tensor):
                return constant
        self._constants.append(tensor.clone())
        return self._constants[-1]


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device

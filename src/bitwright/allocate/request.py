"""The size that the user asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from bitwright.allocate.cache import DEFAULT_CONTEXT, context_to_fit, weight_budget
from bitwright.codecs.scheme import ANY_GROUP, FLOAT, Scheme, parse_scheme
from bitwright.formats.base import Format
from bitwright.formats.gguf.preset_names import check_preset
from bitwright.formats.gguf.presets import preset_bytes
from bitwright.formats.gguf.readout import is_of_backbone
from bitwright.sizes import as_bytes
from bitwright.store.readout import Task


@dataclass(frozen=True)
class SizeRequest:
    """A size in at most one of `bpw`, `size`, `bits`, `fit`, `like` and `max_kl`, with any constraints on tensors."""

    bpw: float | None = None
    size: int | str | None = None
    bits: int | str | None = None
    group_size: int | None = None
    fit: int | str | None = None
    context: int | None = None
    #: The host's memory, where `fit` is that of a GPU.
    host_memory: int | str | None = None
    #: The values of `--set`, each GLOB=BITS[/GROUP].
    pins: Sequence[str] = ()
    towers: int | str | None = None
    policy: str | None = None
    #: One of llama.cpp's presets.
    like: str | None = None
    max_kl: float | None = None
    #: Whether a GGUF may be slower than the preset of its size.
    ignore_speed: bool = False

    @property
    def has_size(self) -> bool:
        """Whether a size was given. Without one, the job takes the format's usual size."""
        return any(size is not None for size in (self.bpw, self.size, self.bits, self.fit, self.like, self.max_kl))

    @property
    def preset(self) -> str | None:
        """The usual spelling of the preset that `like` names, if it is given."""
        return self.like and check_preset(self.like)

    @property
    def label(self) -> str | None:
        """The last part of the name of a file of this size, such as 4.5bpw or Q4_K_M."""
        return self.preset if self.bpw is None else f"{float(self.bpw):.10g}bpw"

    @property
    def uniform(self) -> Scheme | None:
        """The one scheme that `bits` and `group_size` ask for, or None under a budget."""
        if self.bits is None:
            return None
        scheme = parse_scheme(str(self.bits))
        if self.group_size is not None and scheme.group == ANY_GROUP:
            return parse_scheme(f"{scheme.bits}/{self.group_size}")
        return scheme

    def tokens(self, target: Format) -> int:
        """Return the context that `fit` makes room for."""
        return context_to_fit(target, self.context, DEFAULT_CONTEXT)

    def budget(self, target: Format, smallest: int) -> int | None:
        """Return the most bytes of tensors that may be written, or None for `bits` and `max_kl`, which set no limit.

        `smallest` is the least that the model can take. `fit` shrinks the cache to leave room for that.
        """
        if self.bpw is not None:
            return int(Fraction(str(self.bpw)) * target.parameters / 8)
        if self.like is not None:
            nbytes = preset_bytes(target.inventory, self.like)
            # A preset's size leaves out a scoring head, for which a very small model has no other room.
            has_head = target.inventory.task in (Task.RANKING, Task.CLASSIFICATION)
            return max(nbytes, smallest) if has_head and smallest - nbytes <= _head_bytes(target) else nbytes
        if self.host_memory is not None:  # This only bounds the size, since placement.py has the real limits.
            return max(smallest, (as_bytes(self.fit) or 0) + (as_bytes(self.host_memory) or 0))
        if (fit := as_bytes(self.fit)) is not None:
            return weight_budget(target, fit, self.tokens(target), smallest)
        return as_bytes(self.size)


def _head_bytes(target: Format) -> int:
    weights = target.inventory.weights.values()
    return sum(target.nbytes(weight, FLOAT) for weight in weights if not is_of_backbone(target.inventory, weight))

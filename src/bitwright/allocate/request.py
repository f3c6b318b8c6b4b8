"""The size that the user asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from bitwright.allocate.cache import context_to_fit, weight_budget
from bitwright.codecs.scheme import ANY_GROUP, Scheme, parse_scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.gguf.presets import check_preset, preset_bytes
from bitwright.sizes import as_bytes

POLICIES = ("axquant",)
DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class SizeRequest:
    """A size in exactly one of `bpw`, `size`, `bits`, `fit`, `like` and `max_kl`, with any constraints on tensors."""

    bpw: float | None = None
    size: int | str | None = None
    bits: int | str | None = None
    group_size: int | None = None
    fit: int | str | None = None
    context: int | None = None
    #: The values of `--set`, each GLOB=BITS[/GROUP].
    pins: Sequence[str] = ()
    towers: int | str | None = None
    policy: str | None = None
    #: One of llama.cpp's presets.
    like: str | None = None
    max_kl: float | None = None
    #: Whether a GGUF may be slower than the preset of its size.
    ignore_speed: bool = False

    def __post_init__(self) -> None:
        sizes = (self.bpw, self.size, self.bits, self.fit, self.like, self.max_kl)
        if sum(size is not None for size in sizes) != 1:
            raise BitwrightError(
                "Give the size in exactly one way: --bpw 4.5, --size 700MB, --bits 4, --fit 24GB, --like Q4_K_M, "
                "--max-kl 0.05 or --plan FILE."
            )
        if self.group_size is not None and self.bits is None:
            raise BitwrightError(
                "--group-size goes with --bits. Under a budget, pin groups with --set GLOB=BITS/GROUP."
            )
        if self.context is not None and (self.fit is None or self.context < 1):
            raise BitwrightError(
                "--context is a number of tokens, and goes with --fit. Write --fit 24GB --context 32768."
            )
        if self.bpw is not None and not 0 < self.bpw < math.inf:
            raise BitwrightError(f"--bpw {self.bpw} is not a size. Give bits per weight, such as 4.5.")
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise BitwrightError(f"--max-kl {self.max_kl} cannot be met. Give a KL above zero, such as 0.05.")
        if self.policy not in (None, *POLICIES):
            raise BitwrightError(f"{self.policy!r} is not a policy. Use --policy {' or '.join(POLICIES)}.")
        if self.like is not None:
            check_preset(self.like)
        # Parsing refuses a malformed value now, before any work is done.
        as_bytes(self.size)
        as_bytes(self.fit)
        _ = self.uniform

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
            return preset_bytes(target.inventory, self.like)
        if (fit := as_bytes(self.fit)) is not None:
            return weight_budget(target, fit, self.tokens(target), smallest)
        return as_bytes(self.size)

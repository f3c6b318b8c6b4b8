"""GPTQ for codebooks, whose codes stand for vectors of consecutive columns.

This is block LDLQ (Tseng et al., arXiv 2402.04396). Errors travel between groups as in `gptq.py`. Inside a group, each
vector takes the codeword that is nearest under the diagonal of its block of the factored H, and its errors are fed back
together. Each group is rounded at every scale that it can store, and keeps the best under its whole Hessian.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from bitwright.recipe import current_recipe
from bitwright.solver.gptq import GptqState
from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels.codebook import MAX_GROUP, MAX_HALVES, MAX_MERGES, SCRATCH_LANES, CodebookArgs
from bitwright.solver.kernels.scalar import DESCENT, GPTQ, RTN

#: A merge costs about as much as four comparisons, so it must save more.
_LEAST_SHARING = 5


@dataclass(frozen=True, eq=False)
class Codebook:
    """A type whose weights are w = d · unit · (2s + 1) · (± codeword ± delta).

    Each super-block stores a float16 d, and each group an integer s.
    """

    #: [count, codeword_dim]
    codewords: Tensor
    #: The columns in a group, and in a super-block.
    group: int
    super_block: int
    #: The largest s.
    max_scale_code: int
    unit: float
    #: d is chosen so that the largest value that a super-block can hold is its largest weight times this.
    headroom: float
    #: Whether each weight stores a sign beside its codeword.
    signed: bool = True
    #: Whether each vector must have an even number of negative signs.
    even_signs: bool = False
    delta: float = 0.0
    #: This many columns share the sign of delta.
    delta_columns: int = 0

    @cached_property
    def alphabet(self) -> Tensor:
        """The values that occur in codewords, ascending."""
        alphabet: Tensor = self.codewords.unique()
        return alphabet

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """Every value that ± codeword ± delta can give one weight, ascending."""
        values = torch.cat([self.alphabet, -self.alphabet]) if self.signed else self.alphabet
        return tuple(torch.cat([values - self.delta, values + self.delta]).unique().tolist())

    def as_numbers(self, words: Tensor) -> Tensor:
        """Read each of `words` [..., length] as a number whose digits, lowest first, are indices into the alphabet."""
        digits = torch.bucketize(words.contiguous(), self.alphabet)
        place_values = len(self.alphabet) ** torch.arange(words.shape[-1])
        numbers: Tensor = (digits * place_values).sum(-1)
        return numbers

    def super_scales(self, W: Tensor) -> Tensor:
        """Return d · unit [matrices, rows, super-blocks], with d as float16 stores it, and 0 for a block of zeros."""
        largest_value = self.levels[-1] * (2 * self.max_scale_code + 1) * self.unit
        wanted = W.unflatten(-1, (-1, self.super_block)).abs().amax(-1) * (self.headroom / largest_value)
        half = torch.finfo(torch.float16)
        d: Tensor = wanted.clamp(half.tiny * half.eps, half.max).half().float() * (wanted > 0)
        return d * self.unit


def gptq_codebook(W: Tensor, ldl: BlockLDL, book: Codebook, descents: int = 0) -> tuple[QuantizedTensor, Tensor]:
    """Quantize W [matrices, rows, columns] to a codebook, and return it with each row's loss e H eᵀ, as `gptq` does.

    The result has a code for each weight, which indexes `book.levels`, and the super-block scales in `outer`.
    """
    device = W.device
    W = W.to(ldl.pivots.device)
    state = GptqState(W, ldl, book.group, SCRATCH_LANES)
    super_scales = book.super_scales(W)
    state.set_super_scales(torch.stack([super_scales, super_scales], -1))  # There is no bias to use the second.

    every_scale = book.max_scale_code + 1
    if ldl.forward is None:
        state.run_pass(_kernel_args(state, RTN, book, every_scale))
    else:
        state.run_pass(_kernel_args(state, GPTQ, book, every_scale))
        for _ in range((descents + 1) // 2):  # Descents gain little here, so every second one is left out.
            state.run_pass(_kernel_args(state, DESCENT, book, current_recipe().codebook_descent_trials))
    return state.result(book.levels, super_scales, device)


def _kernel_args(state: GptqState, mode: int, book: Codebook, trials: int) -> CodebookArgs:
    """Return the codebook kernel's arguments for one pass, which tries `trials` scales for each group."""
    alphabet, first_halves, second_halves, merges = _codeword_tables(book, state.W.device)
    coupling = state.coupling(mode)
    if mode == RTN:
        vector_feedback = coupling.H  # RTN does not read it.
        weights = state.ldl.pivots.contiguous()
    else:
        assert coupling.vectors is not None
        vector_feedback, weights = coupling.vectors
    return CodebookArgs(
        **state.shared_args(mode),
        vector_feedback=vector_feedback,
        weights=weights,
        alphabet=alphabet,
        first_halves=first_halves,
        second_halves=second_halves,
        merges=merges,
        alphabet_size=len(alphabet),
        first_half_count=len(first_halves),
        merge_count=len(merges),
        codeword_dim=book.codewords.shape[1],
        trial_count=trials,
        signed=book.signed,
        even_signs=book.even_signs,
        deltas_per_group=2 if book.delta_columns == book.group else 1,
        deltas_per_vector=2 if 0 < book.delta_columns < book.group else 1,
        delta=book.delta,
        max_scale_code=book.max_scale_code,
    )


@lru_cache(maxsize=16)
def _codeword_tables(book: Codebook, device: torch.device) -> tuple[Tensor, ...]:
    """Return the `alphabet`, `first_halves`, `second_halves` and `merges` of `CodebookArgs`."""
    # The kernel checks no bounds.
    assert len(book.alphabet) ** (book.codewords.shape[1] // 2) <= MAX_HALVES
    assert book.group <= MAX_GROUP
    firsts, seconds = (book.as_numbers(half) for half in book.codewords.chunk(2, 1))
    follows = torch.zeros(MAX_HALVES, MAX_HALVES + MAX_MERGES)
    follows[firsts, seconds] = 1
    merges = _merge_shared(follows)

    first_halves = []
    second_halves: list[int] = []
    for first in firsts.unique().tolist():
        numbers = follows[first].nonzero()[:, 0].tolist()
        second_halves += numbers + numbers[: len(numbers) % 2]
        first_halves.append((first, len(second_halves) // 2))
    tables = (torch.tensor(table, dtype=torch.int32).view(-1, 2) for table in (first_halves, second_halves, merges))
    return tuple(table.to(device) for table in (book.alphabet, *tables))


def _merge_shared(follows: Tensor) -> list[tuple[int, int]]:
    """Return the merges, each of which is the pair that most first halves still share, as in byte-pair encoding.

    `follows` [first halves, second halves and merges] is 1 where the two make codewords. It is updated in place.
    """
    merges: list[tuple[int, int]] = []
    while len(merges) < MAX_MERGES:
        sharing = (follows.T @ follows).triu(1)
        if sharing.max() < _LEAST_SHARING:
            break
        one, other = divmod(int(sharing.argmax()), len(sharing))
        both = follows[:, one] * follows[:, other]
        follows[:, [one, other]] -= both[:, None]
        follows[:, MAX_HALVES + len(merges)] = both
        merges.append((one, other))
    return merges

"""Examples of several lengths, held in one tensor of windows [examples, longest].

An embedder, a reranker or a classifier reads each text on its own. A window then holds one example, and `PADDING` after
it. Padding never runs: the examples are ordered by length, and only those of one length share a chunk. So they need no
attention mask, and no sum over tokens has to leave any out.

Two high bits of an id say what else the model must know of that token.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PADDING = -1
#: This marks a token of a pair's second text, where the tokenizer gives that another token type.
SECOND_TEXT = 1 << 30
#: This marks a token of a prompt that pooling leaves out.
NOT_POOLED = 1 << 29


def as_windows(examples: Sequence[Sequence[int]]) -> Tensor:
    """Return the windows of examples that are ordered by length."""
    return pad_sequence([torch.tensor(ids) for ids in examples], batch_first=True, padding_value=PADDING)


def token_count(windows: Tensor) -> int:
    """Return the number of tokens in some windows, without any padding."""
    return int((windows != PADDING).sum())


def runs_of_one_length(windows: Tensor) -> Iterator[tuple[range, int]]:
    """Yield each run of neighbouring windows that have the same number of tokens, with that number."""
    first = 0
    for length, run in groupby((windows != PADDING).sum(1).tolist()):
        stop = first + len(list(run))
        yield range(first, stop), length
        first = stop


def model_inputs(ids: Tensor) -> dict[str, Tensor]:
    """Return the arguments of Transformers' model for ids [windows, length] without padding."""
    inputs = {"input_ids": ids & (NOT_POOLED - 1)}
    if (ids >= SECOND_TEXT).any():
        inputs["token_type_ids"] = (ids >= SECOND_TEXT).long()
    return inputs

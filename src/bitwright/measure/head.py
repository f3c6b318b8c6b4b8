"""The backward pass starts from the objective's probe: at a language model's head, or at each example's output."""

import numpy as np
import torch
from torch import Tensor

from bitwright.backend.threads import overlapped
from bitwright.measure.hessians import Accumulator, InputSums, Sums
from bitwright.measure.input_losses import input_losses
from bitwright.measure.objective import objective_of
from bitwright.model.run.blocks import BlockModel, Stream

_SIGN_OFFSETS = 1 << 20


@torch.no_grad()
def backward_head(
    model: BlockModel, features: Tensor, is_text: Tensor, lengths: list[int], seed: int
) -> tuple[Tensor, Sums]:
    """Return the gradient of the head's input in the first windows, and the head's sums over all the tokens.

    `features` [tokens, hidden] is the head's input, and the gradient overwrites it. `lengths` are those of the windows
    that get gradients. Only tokens for which `is_text` [tokens, 1] holds have one.
    """
    sampled = sum(lengths)
    rest = _rest_sums(model, features[sampled:], is_text[sampled:])
    stands_for = len(features) / sampled
    states = features[:sampled]
    objective = objective_of(model.weights)
    vocabulary, columns = model.graph.shapes[model.graph.head]
    offsets = torch.cat([sign_offsets(seed, window, length) for window, length in enumerate(lengths)]).to(model.device)
    signs = sign_table(seed, vocabulary).to(model.device).unfold(0, vocabulary, 1)

    def backward(part: slice) -> tuple[Tensor, Tensor, Tensor]:
        x = states[None, part].clone().requires_grad_()
        with torch.enable_grad():
            output, logits = model.head(x)
        dlogits = torch.empty_like(logits[0])
        for rows in model.backend.cached_rows(dlogits):
            epsilon = signs[offsets[part][rows], : logits.shape[-1]].mul_(is_text[part][rows])
            dlogits[rows] = objective.probe(logits[0, rows], epsilon)
            del epsilon  # on a GPU it is as large as the logits
        dx, g = torch.autograd.grad(logits, [x, output], dlogits[None])
        states[part] = dx[0]
        return x.detach(), g, input_losses(x.detach(), dx)

    H = Accumulator(vocabulary, columns, model.backend, stands_for=stands_for)
    step = max(1, min(model.backend.batches.tokens // 4, model.backend.batches.logits // vocabulary))
    parts = [slice(first, min(sampled, first + step)) for first in range(0, len(states), step)]
    with model.loaded("head"), overlapped(backward, zip(parts)) as results:
        for x, g, losses in results:
            H.add(x, g)
            H.input_losses += losses
    return states, H.finish(len(states), rest)


def backward_readout(model: BlockModel, stream: Stream, seed: int) -> list[Tensor]:
    """Return the gradient of each chunk's last result, for a stream of examples that has passed the last stage.

    The sums are later divided by the number of tokens. So the probe is scaled, and they predict the loss per example.
    """
    objective = objective_of(model.weights)
    last = model.graph.layers
    pairs = zip(stream.chunks, stream.states, strict=True)
    results = [state[chunk.stages[last].result or 0].detach().requires_grad_() for chunk, state in pairs]
    with torch.enable_grad():
        outputs = objective.outputs(torch.cat(list(map(model.read, stream.chunks, results))))
    signs = torch.from_numpy(np.random.default_rng(seed).integers(2, size=outputs.shape) * 2 - 1).to(outputs)
    probe = objective.probe(outputs.detach(), signs) * (stream.chunks[-1].tokens.stop / len(outputs)) ** 0.5
    return list(torch.autograd.grad(outputs, results, probe))


def _rest_sums(model: BlockModel, features: Tensor, is_text: Tensor) -> Sums | None:
    """Return the sums of the head's inputs in the windows that get no gradients, if there are any."""
    if not len(features):
        return None
    sums = InputSums(features.shape[-1], model.backend)
    step = model.backend.batches.tokens
    for x, counts in zip(features.split(step), is_text.flatten().split(step), strict=True):
        sums.add(x, counts)
    return sums.finish()


def sign_table(seed: int, vocabulary: int) -> Tensor:
    """Return a long vector of random signs, of which each token takes a stretch as long as the vocabulary."""
    signs = np.random.default_rng(seed).integers(2, size=_SIGN_OFFSETS + vocabulary - 1) * 2 - 1
    return torch.from_numpy(signs).float()


def sign_offsets(seed: int, window: int, length: int) -> Tensor:
    """Return where each token's signs start in `sign_table`. Each window has a seed, so batching changes nothing."""
    return torch.from_numpy(np.random.default_rng([seed, window]).integers(_SIGN_OFFSETS, size=length))

"""What it costs that a runtime rounds a matrix's inputs to 8 bits, as llama.cpp does.

A block of channels shares one step, which its largest magnitude sets. With the gradient dx of an input x:

    step = max |x| over the block / 127
    loss = ½ Σ dx² · min(x², step² / 12)

No error feedback makes up for this noise. It is large where one channel is far larger than the others of its block.
"""

import torch
from torch import Tensor

#: The numbers of channels that may share a step. Each is a multiple of the one before.
BLOCKS = (32, 256)

#: Every so many tokens are looked at. It is odd, so as not to land on the start of every window.
_STRIDE = 3


def input_losses(x: Tensor, dx: Tensor) -> Tensor:
    """Return twice the loss at each of `BLOCKS`, summed over the tokens of x and dx [..., channels].

    It is zero for a block that does not divide the channels.
    """
    x = x.flatten(0, -2)
    squares = x[::_STRIDE].square()
    sensitivity = dx.flatten(0, -2)[::_STRIDE].square()
    losses = x.new_zeros(len(BLOCKS))
    for index, block in enumerate(BLOCKS):
        if x.shape[1] % block == 0:
            in_blocks = squares.unflatten(1, (-1, block))
            noise = torch.minimum(in_blocks, in_blocks.amax(-1, keepdim=True) / (12 * 127**2))
            losses[index] = noise.flatten(1).mul_(sensitivity).sum()
    return losses * (len(x) / max(1, len(squares)))

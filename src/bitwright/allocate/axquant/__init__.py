"""AXQuant's plans: their schema, their rules, and translation to and from Bitwright's plans.

`inspect` reads `schema.py` and `rules.py`, so those two must not import torch.
"""

import typing  # SHIM

if typing.TYPE_CHECKING:  # SHIM
    from bitwright.allocate.axquant.translate import from_axquant as from_axquant  # SHIM
    from bitwright.allocate.axquant.translate import to_axquant as to_axquant  # SHIM


def __getattr__(name: str) -> object:  # SHIM
    if name not in ("from_axquant", "to_axquant"):  # SHIM
        raise AttributeError(name)  # SHIM
    return getattr(__import__(f"{__name__}.translate", fromlist=[name]), name)  # SHIM

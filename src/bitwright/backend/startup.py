"""Settings that torch and its OpenMP library read from the environment only once, as they start."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: A value that the user has set is never replaced.
TORCH_ENVIRONMENT = {
    # A thread that spins while it waits takes the core from the very thread that it waits for, on a busy machine.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Large tensors get huge pages on Linux, which makes their page faults several times cheaper.
    "THP_MEM_ALLOC_ENABLE": "1",
}


@contextmanager
def while_torch_loads() -> Iterator[None]:
    """Apply `TORCH_ENVIRONMENT` if torch is first imported in this context, and leave the environment as it was."""
    added = [] if "torch" in sys.modules else [name for name in TORCH_ENVIRONMENT if name not in os.environ]
    os.environ.update({name: TORCH_ENVIRONMENT[name] for name in added})
    try:
        yield
        if added and "torch" in sys.modules:
            sys.modules["torch"].empty(1)  # The allocator reads its setting on first use.
    finally:
        for name in added:
            del os.environ[name]

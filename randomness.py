"""The process's global random generators, lent to one thread at a time.

Facemill's own code draws from generators that it is given. Dropout and users' code draw from the global ones of
Python, NumPy and PyTorch, which would make a run depend on the timing of its threads.
"""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

LOCK = threading.RLock()  # held by whatever may draw from them


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within the block they start from `seed`. Afterwards they are as they were."""
    with LOCK, ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield

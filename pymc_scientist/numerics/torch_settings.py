"""Using torch without leaving a trace in its global settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def isolated_torch(seed: int = 0, *, one_thread: bool = True) -> Iterator[None]:
    """Seed torch, and fix its dtype and threads, for the length of the block.

    Small models run faster on one thread, and then give the same numbers on any core count.
    """
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.enable_grad():
        try:
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed_all(seed)
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(1 if one_thread else threads)
            yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)

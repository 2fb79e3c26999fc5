"""Leaving a GPU short of memory."""

import contextlib

import torch


@contextlib.contextmanager
def room_for(more_bytes):
    """Limits this process alone. A stream of its own keeps it from blocks that torch has cached."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + more_bytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.synchronize()

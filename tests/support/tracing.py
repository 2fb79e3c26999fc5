"""Calls under torch.compile and opcheck, and in CUDA graphs."""

import contextlib

import torch


def compile_whole(function, backend="aot_eager", dynamic=None):
    """As one graph, with nothing kept from earlier tests."""
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def check_op(op, *arguments):
    """That its schema and its fake kernel describe what it does."""
    torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))


def captured(call):
    """A CUDA graph of the call, and the results that each replay overwrites."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, call()


@contextlib.contextmanager
def without_waiting():
    """Inside, it is an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")

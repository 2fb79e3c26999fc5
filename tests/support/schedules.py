"""Looking at what a schedule ran."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import sageattn
from sageattn._backends.native import attention as native
from sageattn._integrations import schedule


@contextlib.contextmanager
def sparse_calls():
    """The keywords of each call that a schedule makes of `sparse_sageattn`, with its `results`."""
    calls = []

    def spy(*inputs, **keywords):
        results = sageattn.sparse_sageattn(*inputs, **keywords)
        calls.append(SimpleNamespace(tokens=inputs[0].shape[2], results=results, **keywords))
        return results

    with mock.patch.object(schedule, "sparse_sageattn", spy):
        yield calls


@contextlib.contextmanager
def further_rounds():
    """For each call that takes its heads in rounds, how many follow its first."""
    counts, rounds = [], native.rounds

    def spy(*arguments):
        own = list(rounds(*arguments))
        counts.append(len(own) - 1)
        return own

    with mock.patch.object(native, "rounds", spy):
        yield counts


def kind_of(call):
    """Of a report's row: "sparse", "fast", "accurate", "exact" or "SDPA"."""
    return call.path.split()[0]


def self_attention(report, tokens):
    """(step, layer, kind) of the calls with at least so many keys."""
    long = [call for call in report.calls if call.k_shape and call.k_shape[2] >= tokens]
    return [(call.step, call.layer, kind_of(call)) for call in long]


def assert_counts_match(report, kernels, device, further=()):
    """`kernels` is from `kernels_run`. On the CPU that sees the dense reference alone."""
    kinds = [kind_of(call) for call in report.calls]
    dense, sparse = kinds.count("fast") + kinds.count("accurate"), kinds.count("sparse")
    quantized = sum(x.startswith(("attend_fast", "attend_accurate")) for x in kernels)
    assert quantized == dense + sum(further) + sparse * (device == "cuda") > 0
    if device == "cuda":
        assert sum(x.startswith("choose") for x in kernels) == sparse, set(kernels)

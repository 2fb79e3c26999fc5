"""Made-up results of the trial, and a process that has run none yet."""

import pytest

from sageattn._backends import self_check, trial
from sageattn._core.types import SDPA, Timing
from sageattn._ops import dispatch

PER_SCORE = 1e-12


def timing(per_score, per_query=0, masked=1):
    """In units of PER_SCORE."""
    return Timing(0, per_score * PER_SCORE, per_query * PER_SCORE, 0, masked, masked, 0.01)


def made_up_timings(target):
    """`fast` wins from 2,048 keys on, but not on RDNA3 or on a B200."""
    if target.name.startswith("gfx11"):
        ours = {"fast_int8": timing(1.7), "accurate": timing(1.6)}
    else:
        slowness = 5 if target.name == "sm100" else 1
        ours = {"fast_int8": timing(slowness, 850), "accurate": timing(1.3 * slowness, 850)}
    return {SDPA: timing(1.5), "exact": timing(10), **ours}


def forget_the_process():
    for memory in (self_check._verdicts, self_check.postponed, trial._outcomes, trial._next_try):
        memory.clear()
    dispatch.forget_plans()
    for cached in (dispatch.notice, trial._torchs_kernels):
        cached.cache_clear()


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Trials really run, with an empty cache folder. Calling the result starts another process."""
    monkeypatch.setenv("SAGEATTN_CACHE", str(tmp_path / "cache"))
    for variable in ("SAGEATTN_PRECISION", "SAGEATTN_SPARSE", "SAGEATTN_TRIAL"):
        monkeypatch.delenv(variable, raising=False)
    forget_the_process()
    yield forget_the_process
    forget_the_process()

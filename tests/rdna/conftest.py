import pytest

from sageattn._backends import self_check
from sageattn._ops import dispatch


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    dispatch.notice.cache_clear()


@pytest.fixture
def stricter_self_check(monkeypatch):
    for limit in ("_MOST_RELATIVE_L1", "_MOST_LSE_ERROR", "_MOST_LOCAL_L1"):
        monkeypatch.setattr(self_check, limit, getattr(self_check, limit) / 5)

import pytest

from sageattn._backends import self_check
from support import trials


@pytest.fixture(autouse=True)
def as_on_a_new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEATTN_CACHE", str(tmp_path / "cache"))
    trials.forget_the_process()


@pytest.fixture
def stricter_self_check(monkeypatch):
    for limit in ("_MOST_RELATIVE_L1", "_MOST_LSE_ERROR", "_MOST_LOCAL_L1"):
        monkeypatch.setattr(self_check, limit, getattr(self_check, limit) / 5)

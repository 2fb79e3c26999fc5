"""The trial on emulated Radeons, with real kernels on small sizes, and planted times."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import sageattn
from rdna import machine
from rdna.marks import needs_llvm
from sageattn import _cli
from sageattn._backends import store, trial
from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._core import settings, torch_private
from sageattn._core.types import SDPA
from support.bounds import RELATIVE_L1
from support.cases import gaussian, relative_l1
from support.oracle import exact

pytestmark = needs_llvm

CPU = torch.device("cpu")
LONG, SHORT = gaussian("cpu", 2048, 2048, 64, heads=1), gaussian("cpu", 30, 30, 64)
REAL_IDENTITY = library.identity_of


class Card:
    """How fast each candidate is, and how often they were timed."""

    def __init__(self):
        self.slowness = {SDPA: 2, "exact": 3, "accurate": 1.5, "fast_int8": 1}
        self.trials = 0

    def least_seconds(self, calls, *_):
        self.trials += 1
        return {name: [self.slowness[name] * x for x in (24, 1, 4, 24, 24, 24)] for name in calls}


@pytest.fixture
def card(new_process, monkeypatch):
    card = Card()
    monkeypatch.setattr(trial, "_least_seconds", card.least_seconds)
    for name, size in {"_QUERIES": 16, "_MANY_KEYS": 192, "_FEW_KEYS": 8}.items():
        monkeypatch.setattr(trial, name, size)
    with machine.emulating("gfx1100"):
        yield card


@pytest.fixture
def quick_card(card, monkeypatch):
    """Without the self-check, which takes most of the time."""
    monkeypatch.setattr(trial.self_check, "_trials", lambda *_: iter(()))
    return card


def recipe_of(tensors):
    plan = sageattn.explain(*tensors)
    return SDPA if plan.backend == "sdpa" else plan.recipe.name


def test_the_first_long_call_checks_and_times_and_no_later_one(card, new_process):
    assert recipe_of(SHORT) == SDPA and not machine.kernels_run() and card.trials == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = sageattn.explain(*LONG)
    assert plan.recipe.name == "fast_int8" and "2.00 times SDPA's speed" in plan.reason
    assert {"attend_fast", "attend_accurate", "classify_blocks"} <= machine.kernels_run()
    new_process()
    card.slowness["fast_int8"] = 9
    assert sageattn.explain(*LONG) == plan and card.trials == 1 and not machine.kernels_run()


@pytest.mark.parametrize("least_keys", [0, 192], ids=["always", "on the long call alone"])
def test_a_wrong_recipe_loses_however_fast(card, new_process, monkeypatch, least_keys):
    launch = native.launch

    def faulty(plan, q, k, *arguments):
        out, lse = launch(plan, q, k, *arguments)
        is_wrong = plan.precision == "fast" and least_keys in (0, k.shape[2])
        return (out.flip(-1) if is_wrong else out), lse

    monkeypatch.setattr(native, "launch", faulty)
    for _ in range(2):  # each process hears of it
        with pytest.warns(UserWarning, match="does without some kernels.*fast"):
            assert recipe_of(LONG) == "accurate"
        with pytest.raises(RuntimeError, match=r"fast.* failed"):
            sageattn.sageattn(*SHORT, precision="fast")
        new_process()


def zeros(q, *_, **__):
    return torch.zeros_like(q)


def failing(*_, **__):
    raise RuntimeError("HIP error: invalid argument")


@pytest.mark.parametrize("broken", [zeros, failing])
def test_our_exact_kernels_stand_in_for_a_broken_sdpa(quick_card, monkeypatch, broken):
    monkeypatch.setattr(torch_private, "sdpa", broken)
    quick_card.slowness |= {SDPA: 0.1, "exact": 0.5}
    with pytest.warns(UserWarning, match="torch's own SDPA is broken"):
        for attend in (sageattn.sageattn, sageattn.scaled_dot_product_attention):
            assert relative_l1(attend(*SHORT), exact(*SHORT)[0]) <= RELATIVE_L1["exact"]
        assert recipe_of(LONG) == "exact"


def test_an_sdpa_that_fails_only_on_the_long_call_loses_its_short_ones(quick_card, monkeypatch):
    real = torch_private.sdpa

    def faulty(q, k, *more, **options):
        return real(q, k, *more, **options) * (k.shape[2] != trial._MANY_KEYS)

    monkeypatch.setattr(torch_private, "sdpa", faulty)
    assert recipe_of(SHORT) == SDPA
    with pytest.warns(UserWarning, match="sdpa failed its trial"):
        assert (recipe_of(LONG), recipe_of(SHORT)) == ("fast_int8", "exact")


def test_a_kernel_that_torch_gains_later_is_checked_and_timed(quick_card, new_process, monkeypatch):
    """As after setting TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL."""
    with monkeypatch.context() as unfused:
        unfused.setattr(torch_private, "fused_sdp_choice", lambda *_, **__: 0)
        assert recipe_of(LONG) == "fast_int8" and not trial.sdpa_fault(CPU, torch.bfloat16, 64)
    new_process()
    monkeypatch.setattr(torch_private, "sdpa", zeros)
    with pytest.warns(UserWarning, match="SDPA is broken"):
        assert recipe_of(SHORT) == "exact" and recipe_of(LONG) and quick_card.trials == 2


def test_a_failure_in_tune_undoes_the_stored_results(card, new_process, monkeypatch):
    recipe_of(LONG)
    new_process()
    monkeypatch.setattr(native, "launch", failing)
    assert _cli.main(["tune", "64"]) == 1
    new_process()
    with pytest.raises(RuntimeError, match="failed their self-check"):
        sageattn.sageattn(*SHORT, precision="fast")
    assert not trial.stored(library.hardware_of(CPU), CPU, torch.bfloat16, 64)


def test_a_driver_without_memory_is_no_fault(card, monkeypatch):
    def no_memory(*_):
        raise RuntimeError("cannot load gfx1100_d64.co: out of memory")

    with monkeypatch.context() as full:
        full.setattr(native, "launch", no_memory)
        assert recipe_of(LONG) == SDPA
    out = sageattn.sageattn(*SHORT, precision="accurate")
    assert "classify_mask" in machine.kernels_run() and out.isfinite().all()


def test_with_nothing_that_is_right_a_call_raises(card, monkeypatch):
    monkeypatch.setattr(torch_private, "sdpa", zeros)
    monkeypatch.setattr(native, "launch", failing)
    with (
        pytest.raises(RuntimeError, match=r"SDPA is broken.*self-check"),
        pytest.warns(UserWarning),
    ):
        sageattn.sageattn(*SHORT)


DAMAGES = {
    "empty": lambda text, other: "",
    "cut short": lambda text, other: text[:-5],
    "another number": lambda text, other: text.replace("0.0", "9.0"),
    "no text": lambda text, other: "\udcff" + text,
    "foreign": lambda text, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_means_measuring_again(quick_card, new_process, damage):
    store.save(CPU, "another subject", {SDPA: [1] * 7})
    (other,) = (path.read_text() for path in settings.cache_folder().iterdir())
    recipe_of(LONG)
    for path in settings.cache_folder().iterdir():
        path.write_text(DAMAGES[damage](path.read_text(), other), errors="surrogateescape")
    quick_card.slowness["fast_int8"] = 9
    for _ in range(2):
        new_process()
        assert recipe_of(LONG) == "accurate" and quick_card.trials == 2


def test_another_card_driver_or_version_measures_again(quick_card, new_process, monkeypatch):
    recipe_of(LONG)
    new_process()
    monkeypatch.setattr(library, "identity_of", lambda _: ("another",))
    assert recipe_of(LONG) == "fast_int8" and quick_card.trials == 2


def test_the_identity_names_all_four(card, monkeypatch):
    facts = type("Facts", (), {"name": "Made-up Radeon", "multi_processor_count": 8})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    with FakeTensorMode():
        ours, of_torch, name, driver = REAL_IDENTITY.__wrapped__(torch.device("cuda", 0))
    assert (of_torch, driver) == (torch.__version__, "70200000")
    assert ours.startswith(sageattn.__version__)
    assert name.startswith("Made-up Radeon")


def test_a_folder_that_cannot_be_written_costs_only_time(quick_card, new_process):
    settings.cache_folder().write_text("a file in the folder's place")
    for trials in (1, 2):
        assert recipe_of(LONG) == "fast_int8" and quick_card.trials == trials
        new_process()


def test_the_process_that_ends_first_decides_for_both(quick_card, monkeypatch):
    run, where = trial.run, (library.hardware_of(CPU), CPU, torch.bfloat16, 64)

    def overtaken(*arguments):
        own = run(*arguments)
        quick_card.slowness["fast_int8"] = 9
        trial.keep(run(*arguments), *where)
        return own

    monkeypatch.setattr(trial, "run", overtaken)
    assert recipe_of(LONG) == "accurate"


def test_the_switch_runs_no_trial_but_reads_a_stored_one(quick_card, new_process, monkeypatch):
    monkeypatch.setenv("SAGEATTN_TRIAL", "0")
    assert recipe_of(LONG) == SDPA and quick_card.trials == 0
    assert _cli.main(["tune", "64"]) == 0
    new_process()
    assert recipe_of(LONG) == "fast_int8"
    monkeypatch.setenv("SAGEATTN_TRIAL", "off")
    with pytest.raises(ValueError, match="SAGEATTN_TRIAL"):
        recipe_of(gaussian("cpu", 2048, 2048, 32, heads=1))


def test_tracing_and_a_full_card_postpone_it(quick_card, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    with FakeTensorMode(allow_non_fake_inputs=True):
        assert "has not been timed" in sageattn.explain(*LONG).reason
    with monkeypatch.context() as full:
        full.setattr(trial, "_inputs", no_memory)
        assert recipe_of(LONG) == SDPA
    assert recipe_of(LONG) == SDPA and quick_card.trials == 0  # not again at once
    trial._next_try.clear()
    assert recipe_of(LONG) == "fast_int8"


def test_tune_prints_a_row_for_each_candidate(quick_card, capsys):
    assert _cli.main(["tune", "40"]) == 0
    printed = capsys.readouterr()
    rows = [line.split(" | ") for line in printed.out.splitlines() if "40, bfloat16" in line]
    assert [(row[1], row[3]) for row in rows] == [
        ("fast_int8", "2.00"),
        ("accurate", "1.33"),
        (SDPA, "1.00"),
        ("exact", "0.67"),
    ]
    assert "takes this" in rows[0][-1] and "[2/2]" in printed.err

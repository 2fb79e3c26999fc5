"""The values of the `device` and `gpu` fixtures, and which of a test's variants run."""

import random
from collections import Counter, defaultdict

import pytest

from rdna.marks import needs_llvm
from rdna.runtime import GENERATIONS
from sageattn._core.targets import TARGETS
from support import cases

GPUS = [
    pytest.param("cuda", marks=pytest.mark.gpu),
    *(pytest.param(target, marks=[pytest.mark.rdna, needs_llvm]) for target in GENERATIONS),
]


def fixture(cpu_id):
    """A `device` or, with None, a `gpu`. An emulated Radeon's tensors are on the CPU."""

    @pytest.fixture(scope="module", params=[pytest.param("cpu", id=cpu_id)] * bool(cpu_id) + GPUS)
    def device(request):
        return "cuda" if request.param == "cuda" else "cpu"

    return device


def variant_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def radeon_of(item):
    name = variant_of(item).get("device", variant_of(item).get("gpu"))
    return name if name in GENERATIONS else None


def emulation_of(item):
    """The keywords of the `emulated` marks. A test's own go before its module's."""
    marks = [*item.iter_markers("emulated")]
    keywords = {"count": 2 if marks else 0, "on": GENERATIONS, "ids": None, "kernel": "attend_"}
    for mark in reversed(marks):
        keywords |= mark.kwargs
    return keywords


def spare_variants(items, runs_all):
    spare, thinned, sampled = set(), defaultdict(list), defaultdict(list)
    for item in items:
        variant = variant_of(item)
        if radeon := radeon_of(item):
            emulation, recipe = emulation_of(item), variant.get("recipe", variant.get("quantized"))
            has_kernel = recipe in (None, *cases.recipes_of(TARGETS[radeon]))
            is_chosen = runs_all or not emulation["ids"] or item.callspec.id in emulation["ids"]
            if emulation["count"] != 0 and radeon in emulation["on"] and has_kernel and is_chosen:
                sampled[item.function, radeon, emulation["count"]].append(item)
            else:
                spare.add(item)
        elif variant.get("device") == "cpu" and item.get_closest_marker("thinned_on_cpu"):
            thinned[item.function].append(item)
    if not runs_all:
        spare.update(item for each in thinned.values() for item in _repeats(each))
        for (test, radeon, count), each in sampled.items():
            each.sort(key=lambda item: item.name)
            random.Random(f"{test.__name__} {radeon}").shuffle(each)
            spare.update(each[count or len(each) :])
    return spare


def _repeats(items):
    """Those left once every value has been used, taking the least used values first."""
    left = {item: [(n, repr(x)) for n, x in item.callspec.params.items()] for item in items}
    uses = Counter()
    while needed := [item for item in left if not all(uses[value] for value in left[item])]:
        uses.update(left.pop(min(needed, key=lambda item: sum(uses[x] for x in left[item]))))
    return left

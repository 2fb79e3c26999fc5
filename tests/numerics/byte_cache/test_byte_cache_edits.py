"""What an 8-bit cache holds after each kind of edit."""

import copy
import random

import pytest
import torch

from sageattn import QuantizedKVCache
from sageattn._core.byte_cache import stored_width
from sageattn.reference import _byte_rows
from support.byte_caches import cache_of
from support.cases import assert_same_bits, gaussian, relative_l1

pytestmark = pytest.mark.emulated(kernel="narrow")


def as_stored(k, v):
    """Stacked, on the CPU."""
    width, wide = stored_width(k.shape[-1]), []
    for side, x in enumerate((k, v)):
        rows, scale = _byte_rows.narrowed(x.cpu(), width, is_value=side == 1)
        integers = _byte_rows.integers(rows)
        wide.append(_byte_rows.rotated_back(integers, scale.float()[..., None], x.shape[-1]))
    return torch.stack(wide).to(k.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [1, 8, 17, 40, 64, 72, 128, 160, 255, 256])
@pytest.mark.emulated(count=None)
def test_rows_come_back_with_the_references_bits_and_within_one_percent(device, dim, dtype):
    _, k, v = gaussian(device, 1, 37, dim, batch=2, dtype=dtype)
    exponent = 3 if dtype == torch.float16 else 25
    k *= torch.logspace(-exponent, exponent, 37, device=device)[:, None]
    v[:, :, 0], v[:, :, 1], v[:, :, 2, 1:] = 0, 3, 0
    held = cache_of(k, v).read()
    assert_same_bits(held, as_stored(k, v))
    for x, back in zip((k.double(), v.double()), held, strict=True):
        assert ((back - x).norm(dim=3) <= 0.011 * x.norm(dim=3)).all()


def test_the_largest_float16_stays_finite(device):
    k = torch.full((1, 1, 2, 64), 65504, dtype=torch.float16, device=device)
    cache = cache_of(k / 65504, -k)
    assert relative_l1(cache.read()[1], -k) < 0.01 and relative_l1(cache.attend(k * 0), -k) < 0.01


@pytest.mark.parametrize("view", ["NHD", "strided", "misaligned", "expanded"])
def test_views_store_the_bits_of_clean_tensors(device, view):
    _, k, v = gaussian(device, 1, 20, 64, batch=2)
    if view == "expanded":
        v = v[:1].repeat(2, 1, 1, 1)
    expected = cache_of(k, v).read()
    if view == "NHD":
        cache = QuantizedKVCache(2, 2, 20, 64, device=device, tensor_layout="NHD")
        cache.append(k.transpose(1, 2).contiguous(), v.transpose(1, 2))
        return assert_same_bits([x.transpose(1, 2) for x in cache.read()], expected)
    k, v = {
        "strided": torch.stack([k, v], -1).unbind(-1),
        "misaligned": (torch.cat([k[..., :3], k], -1)[..., 3:], v),
        "expanded": (k, v[:1].expand_as(v)),
    }[view]
    return assert_same_bits(cache_of(k, v).read(), expected)


def edited(held, name, tokens, sinks, capacity):
    """A list of tokens after an edit, or None if the edit does not fit."""
    count = len(tokens)
    if name in ("drop", "overwrite"):
        kept = held[: len(held) - count]
        return None if count > len(held) else kept if name == "drop" else kept + tokens
    evicted = {"evict": count, "roll": max(0, len(held) + count - capacity), "append": 0}[name]
    after = held[:sinks] + held[sinks + evicted :] + (tokens if name != "evict" else [])
    return after if evicted <= len(held[sinks:]) and len(after) <= capacity else None


@pytest.mark.parametrize("sinks", [0, 3])
@pytest.mark.parametrize("seed", range(3))
def test_random_edits_keep_what_a_list_keeps(device, seed, sinks):
    draw, capacity, steps = random.Random(seed), 19, 120
    _, k, v = gaussian(device, 1, 8 * steps, 16, batch=2, heads=1, seed=seed)
    stored = as_stored(k, v)
    cache = QuantizedKVCache(2, 1, capacity, 16, sinks=sinks, device=device)
    held, refusals = [[], []], 0
    for first in range(0, 8 * steps, 8):
        name = draw.choice(["append", "roll", "roll", "roll", "overwrite", "evict", "drop"])
        counts = draw.choice([[draw.randint(0, 8)] * 2, [draw.randint(0, 8), draw.randint(0, 8)]])
        new = k[:, :, first : first + 8], v[:, :, first : first + 8]
        given = counts[0] if counts[0] == counts[1] else draw.choice([list, k.new_tensor])(counts)
        given = given.long() if isinstance(given, torch.Tensor) else given
        edit, arguments = getattr(cache, name.replace("roll", "append")), (*new, given)
        arguments = arguments[2:] if name in ("evict", "drop") else arguments
        after = [
            edited(own, name, [*range(first + 8 - count, first + 8)], sinks, capacity)
            for own, count in zip(held, counts, strict=True)
        ]
        keywords = {"evict": True} if name == "roll" else {}
        if None in after:
            refusals += 1
            with pytest.raises(ValueError, match=r"cannot|is full"):
                edit(*arguments, **keywords)
        else:
            edit(*arguments, **keywords)
            held = after

        assert cache.lengths == [*map(len, held)]
        for sample, (tokens, got) in enumerate(
            zip(held, torch.stack(cache.read(), 1), strict=True)
        ):
            padding = got.shape[2] - len(tokens)
            assert not got[:, :, :padding].any()
            assert_same_bits([got[:, :, padding:]], [stored[:, sample][:, :, tokens]])
    assert 5 < refusals < steps / 2


def test_copies_are_independent_and_clearing_forgets_the_sinks(device):
    _, k, v = gaussian(device, 1, 30, 32, batch=2)
    cache = cache_of(k, v, counts=[30, 12], sinks=4)
    cache.append(k, v, [9, 0], evict=True)
    before, twin, beams = cache.read(), copy.deepcopy(cache), cache.select([1, 1, 0])
    cache.clear()
    cache.append(-k, -v, 7)
    assert_same_bits(cache.read(), as_stored(-k[:, :, -7:], -v[:, :, -7:]))
    assert_same_bits(twin.read(), before)
    assert beams.lengths == [12, 12, 30]
    assert_same_bits(beams.read(), [x[[1, 1, 0]] for x in before])


@pytest.mark.parametrize(("dim", "share"), [(64, 0.516), (128, 0.508), (256, 0.504)])
def test_it_takes_half_the_memory(dim, share):
    cache = QuantizedKVCache(1, 12, 4096, dim, device="meta")
    assert cache.nbytes / (2 * 12 * 4096 * dim * 2) == pytest.approx(share, abs=5e-4)

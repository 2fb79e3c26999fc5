"""Kinds of input on which 8 bits fail, each at any strength, and the promise that holds on them."""

import math
import random

import torch
from torch.nn.functional import normalize

from support.cases import gaussian, relative_l1
from support.oracle import exact

MOST_HEAD_ERROR, BAD_ROW, MOST_BAD_ROWS = 0.08, 0.25, 0.001
KINDS = {}


class Case:
    """Gaussian q, k and v in float32, which kinds change in place, and the options of the call."""

    def __init__(self, device, seed, queries, keys, dim, heads=2):
        self.q, self.k, self.v = gaussian(
            device, queries, keys, dim, heads=heads, dtype=torch.float32, seed=seed
        )
        self.device, self.queries, self.keys, self.dim = device, queries, keys, dim
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed + 1)
        self.options, self.story = {}, [f"seed {seed}, {queries} x {keys} x {dim}"]

    def add(self, name, level):
        """`level` runs from 0, which is harmless, to 1, which ruins an unguarded result."""
        change, weakest, strongest = KINDS[name]
        strength = weakest * (strongest / weakest) ** level
        change(self, strength)
        self.story.append(f"{name} {strength:.3g}")
        return self

    def tensors(self, dtype=torch.bfloat16):
        return [x.to(dtype) for x in (self.q, self.k, self.v)]

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def direction(self):
        return normalize(self.randn(self.dim), dim=0)

    def some(self, total, most):
        return self.draw.sample(range(total), self.draw.randint(1, min(most, total)))

    def segment_mask(self, length):
        query, key = (torch.arange(n, device=self.device) for n in (self.queries, self.keys))
        return query[:, None] * self.keys // self.queries // length == key // length

    def __str__(self):
        return "; ".join(self.story) + f"; {list(self.options)}"


def kind(weakest, strongest):
    def register(change):
        KINDS[change.__name__] = change, weakest, strongest
        return change

    return register


def along(x, direction):
    return (x @ direction)[..., None] * direction


@kind(2, 300)
def ignored_keys(case, times):
    away = case.direction()
    case.q += 3 * away - along(case.q, away)
    case.k[:, :, case.some(case.keys, 5)] = -away * times * case.dim**0.5


@kind(1, 60)
def register_tokens(case, size):
    half = case.dim // 2
    case.q[..., :half] += 0.5
    case.k[:, :, case.some(case.keys, 5), :half] -= size


@kind(1, 1000)
def later_keys(case, times):
    case.options["is_causal"] = True
    case.k[:, :, case.draw.randrange(case.keys) :] *= times


@kind(1, 1e7)
def later_values(case, times):
    case.options["is_causal"] = True
    case.v[:, :, case.draw.randrange(case.keys) :, : case.dim // case.draw.choice([1, 2])] *= times


@kind(1, 100)
def other_segments(case, times):
    length = case.draw.randint(20, 300)
    case.options["attn_mask"] = case.segment_mask(length)
    for x in case.draw.choice([[case.k], [case.v], [case.k, case.v]]):
        x[:, :, torch.arange(case.keys) // length % 2 == 1] *= times


@kind(1, 100)
def rotary_offsets(case, offset):
    half = case.dim // 2
    first = case.draw.randrange(half - 4)
    rates = 1e4 ** (-torch.arange(half, device=case.device) / half)
    for x in (case.q, case.k):
        x[..., first : first + 8] += offset
        angle = torch.arange(x.shape[2], device=case.device)[:, None] * rates
        a, b, cos, sin = x[..., :half], x[..., half:], angle.cos(), angle.sin()
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


@kind(0.5, 40)
def shared_query_direction(case, times):
    shared = case.direction()
    case.q += times * case.dim**0.5 * shared
    case.k -= along(case.k, shared)


@kind(0.5, 40)
def shared_direction_with_equal_norms(case, times):
    """The guard assumes the largest key, so here it has no margin."""
    case.k.copy_(normalize(case.k, dim=-1) * case.dim**0.5)
    shared_query_direction(case, times)


@kind(1, 40)
def sharp_scores(case, times):
    case.q *= times


@kind(1, 100)
def stray_queries(case, times):
    case.q[:, :, case.some(case.queries, 40)] *= times


@kind(3, 1e7)
def ignored_values(case, times):
    away, rows = case.direction(), case.some(case.keys, 3)
    case.q += 8 * away - along(case.q, away)
    case.k[:, :, rows] = -away * 3 * case.dim**0.5
    case.v[:, :, rows] *= times


@kind(1, 1e4)
def sink_with_a_small_value(case, times):
    toward, sink = case.direction(), case.draw.choice([0, case.draw.randrange(case.keys)])
    case.q += case.dim**0.5 * toward - along(case.q, toward)
    case.k -= along(case.k, toward)
    case.k[:, :, sink] = toward * case.draw.uniform(4, 16)
    case.v += case.draw.choice([0, 1]) * case.randn(case.dim)
    case.v[:, :, sink] /= times


@kind(1, 1000)
def large_value_channels(case, times):
    case.v[..., case.some(case.dim, 8)] *= times


@kind(1, 1e4)
def constant_channel_and_repeated_keys(case, value):
    first = case.draw.randrange(case.keys)
    for x in (case.k, case.v):
        x[:, :, first:] = x[:, :, first, None].clone()
    case.v[..., case.draw.randrange(case.dim)] = value


@kind(1, 30)
def values_that_cancel(case, flatness):
    case.q /= flatness
    case.v -= case.v.mean(2, keepdim=True)


@kind(1, 30)
def values_that_cancel_in_segments(case, flatness):
    length = case.draw.randint(64, 200)
    case.options["attn_mask"] = case.segment_mask(length)
    case.q /= flatness
    for values in case.v.split(length, 2):
        values -= values.mean(2, keepdim=True)


def mixed_case(device, seed, most_tokens):
    """One to three kinds, at random sizes, places and strengths, under any mask or window."""
    draw = random.Random(-seed)
    keys = draw.randint(most_tokens // 16, most_tokens)
    queries = draw.choice([keys, draw.randint(most_tokens // 16, most_tokens)])
    case = Case(device, seed, queries, keys, draw.choice([16, 32, 64, 64, 80, 128, 128, 256]))
    # Cancellation among a few heavy keys lies outside the promise, and repeated keys act as one.
    names = draw.sample([name for name in KINDS if "cancel" not in name], draw.randint(1, 3))
    for name in names:
        case.add(name, draw.random() ** len(names))
    options = [
        {},
        {},
        {"is_causal": True},
        {"window_size": (draw.randint(8, keys), draw.randint(0, keys))},
        {"attn_mask": case.randn(keys) > -1},
        {"attn_mask": case.randn(queries, keys) > 0},
        {"attn_mask": case.randn(keys)},
    ]
    case.options = draw.choice(options) | case.options
    return case


def errors(out, expected, bad_row=BAD_ROW):
    """Each head's relative L1, and its share of bad rows. A NaN is bad."""
    distance = (out.double() - expected).norm(dim=3)
    is_bad = ~(distance <= bad_row * expected.norm(dim=3))
    return relative_l1(out, expected, (2, 3)).nan_to_num(math.inf), is_bad.double().mean(2)


def in_16_bits(q, k, v, **options):
    """What a fused 16-bit kernel gives: it rounds the weights and the output."""
    identity = torch.eye(k.shape[2], device=k.device).expand(*k.shape[:2], -1, -1)
    weights = exact(q, k, identity, **options)[0]
    return (weights.to(q.dtype).double() @ v.double()).to(q.dtype), weights @ v.double()


def assert_promise(out, case, dtype=torch.bfloat16):
    """In every head on which 16 bits are themselves within 1%, and within 10% in each row."""
    rounded, expected = in_16_bits(*case.tensors(dtype), **case.options)
    error, bad_rows = errors(out, expected)
    their_error, their_poor_rows = errors(rounded, expected, 0.1)
    is_kept = (error <= MOST_HEAD_ERROR) & (bad_rows <= MOST_BAD_ROWS)
    is_promised = (their_error <= 0.01) & (their_poor_rows == 0)
    assert is_kept[is_promised].all(), (str(case), error.tolist(), bad_rows.tolist())
    return error[is_promised]

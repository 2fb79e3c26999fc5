"""One public call for each family of kernels, and the small cases that scripts/sanitize runs.

A call takes HND q, k and v and a recipe, and returns an HND output and a log-sum-exp. Its masks and
tables come from each head's own numbers, so a head's result does not depend on the other heads.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

import sageattn
from support import cases

PAGE = 16


def dense(q, k, v, recipe):
    return cases.attend(q, k, v, recipe)


def causal(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, is_causal=True)


def window(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, window_size=(20, 3))


def bool_mask(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, attn_mask=q[..., :1] < k[..., None, :, 0])


def additive_mask(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, attn_mask=k[..., None, :, 0].float())


def key_bias(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, attn_mask=k[..., None, :, 0].contiguous())


def score_bias(q, k, v, recipe):
    return cases.attend(q, k, v, recipe, attn_mask=q[..., :1] * k[..., None, :, 0])


def packed(q, k, v, recipe):
    samples = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    offsets = samples * q.shape[2], samples * k.shape[2]
    tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out, lse = sageattn.sageattn_varlen(*tokens, *offsets, None, None, **_keywords(recipe))
    by_sample = len(q), -1
    return out.unflatten(0, by_sample).transpose(1, 2), lse.unflatten(1, by_sample).transpose(0, 1)


def two_calls(q, k, v, recipe):
    held = sageattn.quantize(q, k, v, attn_mask=_some_keys(k), **cases.keywords_of(recipe))
    return sageattn.attend(held, return_lse=True)


def queries_later(q, k, v, recipe):
    held = sageattn.quantize(None, k, v, query_sample=q, **cases.keywords_of(recipe))
    return sageattn.attend(held, q, return_lse=True)


def sparse(q, k, v, recipe):
    pattern = {"topk": 0.6, "regroup": True, "exact_keys": [(0, 3)]}
    return sageattn.sparse_sageattn(q, k, v, **pattern, **_keywords(recipe))


def planned(q, k, v, recipe):
    """A budget, and then its plan. Two large channels keep a head from being diffuse."""
    q = torch.cat([4 * q[..., :2], q[..., 2:] / 8], -1)
    options = _keywords(recipe)
    *_, plan = sageattn.sparse_sageattn(
        q, k, v, max_error=0.5, regroup=True, return_plan=True, **options
    )
    return sageattn.sparse_sageattn(q, k, v, plan=plan, **options)


def block_mask(q, k, v, recipe):
    blocks = q[..., ::64, :1] < k[..., None, ::64, 0] + 1
    pattern = {"block_mask": blocks, "block_size": 64}
    return sageattn.sparse_sageattn(q, k, v, **pattern, **_keywords(recipe))


def decode(q, k, v, _):
    return _from_pages(q[:, :, :2], k, v, num_splits=5)


def prefill(q, k, v, _):
    return _from_pages(q, k, v)


def decode_bytes(q, k, v, _):
    """From 128 keys on it has room for so many that they are split."""
    mask = (k[..., None, :, 0] < 1).repeat_interleave(q.shape[1] // k.shape[1], 1)
    cache = _in_bytes(k, v, 4 * k.shape[2])
    return cache.attend(q[:, :, :2], attn_mask=mask, wait=False, return_lse=True)


def widened_bytes(q, k, v, recipe):
    keywords = {"precision": recipe, "causal": True, "return_lse": True}
    return _in_bytes(k, v, k.shape[2] - 3).attend(q.repeat(1, 1, 2, 1), **keywords)


def merge(q, k, v, _):
    parts = [x[:, :, :9] for x in (k, v, -v)]
    return sageattn.merge_attention_states(parts, [x[..., 0].float() for x in parts])


def mended(q, k, v, _):
    """SDPA, under a bias that empties some rows and absorbs the scores of others."""
    of_row = torch.where(q[..., :1] < 0, torch.finfo(q.dtype).min, q[..., :1])
    bias = of_row.masked_fill(q[..., :1] > 1, -torch.inf)
    return sageattn.sageattn(q, k, v, attn_mask=bias.repeat(1, 1, 1, k.shape[2]), return_lse=True)


def _keywords(recipe):
    return cases.keywords_of(recipe) | {"return_lse": True}


def _some_keys(k):
    return k[..., None, :, 0] < 1


def _in_bytes(k, v, capacity):
    sizes = *k.shape[:2], capacity, k.shape[3]
    cache = sageattn.QuantizedKVCache(*sizes, sinks=2, dtype=k.dtype, device=k.device)
    for keys, values in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True):
        cache.append(keys, values, [keys.shape[2]] * len(k), evict=True)
    return cache


def _from_pages(q, k, v, **options):
    keys = k.shape[2]
    k, v = (
        pad(x.transpose(1, 2), (0, 0, 0, 0, 0, -keys % PAGE)).reshape(-1, PAGE, *x.shape[1::2])
        for x in (k, v)
    )
    out, lse = sageattn.attention_with_kvcache(
        q.transpose(1, 2),
        k.contiguous(),
        v.contiguous(),
        cache_seqlens=keys,
        block_table=torch.arange(len(k), dtype=torch.int32, device=q.device).view(len(q), -1),
        causal=True,
        return_softmax_lse=True,
        **options,
    )
    return out.transpose(1, 2), lse


# How the name of each call's own kernel starts.
KERNELS = {
    dense: "attend",
    causal: "attend",
    window: "attend",
    bool_mask: "classify_mask",
    additive_mask: "find_mask_peaks",
    packed: "find_sequences",
    two_calls: "queries",
    queries_later: "attend",
    sparse: "split",
    planned: "scout",
    block_mask: "classify_blocks",
    decode: "decode",
    prefill: "attend_exact",
    decode_bytes: "decode_bytes",
    widened_bytes: "widen",
    merge: "merge",
}


def assert_ran(kernels, *calls):
    for call in calls:
        own = (KERNELS | {mended: "mend_rows", score_bias: "find_mask_peaks"})[call]
        assert any(name.startswith(own) for name in kernels), (call.__name__, kernels)


class Case(NamedTuple):
    call: Callable
    recipe: str
    dim: int
    dtype: torch.dtype = torch.bfloat16
    queries: int = 70
    keys: int = 150
    batch: int = 1
    heads: int = 2

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        shape = f"{self.batch}x{self.heads}x{self.queries}x{self.keys}"
        return f"{self.call.__name__}-{self.recipe}-d{self.dim}-{dtype}-{shape}"

    def run(self, device):
        sizes = self.queries, self.keys, self.dim, self.batch, self.heads
        return self.call(*cases.gaussian(device, *sizes, 1, self.dtype), self.recipe)


FEW_KEYS = Case(dense, "fast", 128, queries=130, keys=5, heads=140)  # takes Hopper's kernel for it
STAGED_BIAS = Case(score_bias, "fast", 128, queries=200, keys=600, heads=1)
SPLIT_KEYS = Case(dense, "fast", 128, keys=3500, heads=1)


def small_cases():
    """Between them they launch every kernel of every code object. All their tiles are ragged."""
    quantized = cases.quantized_recipes_of(cases.gpu_architecture())
    for turn, dim in enumerate((64, 128, 256)):
        recipes = [*quantized, "exact"]
        for recipe in recipes:  # enough keys to go round Hopper's ring of stages
            yield Case(dense, recipe, dim, keys=900, heads=1)
        for recipe in quantized:
            yield Case(sparse, recipe, dim, queries=200, keys=400, heads=1)
            yield Case(planned, recipe, dim, queries=70, keys=400, heads=1)
            yield Case(two_calls, recipe, dim, heads=1)
        for index, call in enumerate((causal, window, bool_mask, additive_mask, block_mask)):
            yield Case(call, recipes[(index + turn) % len(recipes)], dim)
        yield Case(packed, quantized[turn % 2], dim - 3, torch.float16, batch=2, heads=1)
        yield Case(queries_later, quantized[turn // 2], dim)
        yield Case(prefill, "exact", dim - 8, torch.float16, queries=20)
        yield from (Case(decode, "exact", dim, dtype) for dtype in (torch.float16, torch.bfloat16))
        yield Case(decode_bytes, "exact", dim - 3 * turn)
    yield Case(widened_bytes, "fast", 40, torch.float16)
    yield Case(merge, "exact", 40)
    yield Case(mended, "exact", 64, heads=1)
    # More work than Hopper has multiprocessors, so that its thread blocks take a second item.
    yield Case(dense, "fast", 128, queries=5, keys=5, heads=140)
    yield FEW_KEYS
    if cases.gpu_architecture():
        yield from _hopper_cases()


def _hopper_cases():
    """Biases that come in a stage of the ring, and so many keys that they are split."""
    for dim in (64, 128, 256):
        for call in (key_bias, score_bias):
            yield STAGED_BIAS._replace(call=call, dim=dim)
        for recipe in ("fast", "accurate", "exact"):
            yield SPLIT_KEYS._replace(recipe=recipe, dim=dim)


if __name__ == "__main__":
    chosen = [case for case in small_cases() if all(word in str(case) for word in sys.argv[1:])]
    if not chosen or not cases.gpu_architecture():
        sys.exit("this needs a GPU with kernels" if chosen else "no case has all of those words")
    for case in chosen:
        print(case, flush=True)
        case.run("cuda")
        torch.cuda.synchronize()

"""Inputs with sparsity to find, and the comparison of a sparse call with its reference."""

from unittest import mock

import torch

from sageattn import explain, reference, sparse_sageattn
from sageattn._backends import sparse as sparse_backend
from sageattn._backends.native import sparse as native_sparse
from sageattn._core.sparsity import COMPUTED, HIDDEN
from support import cases
from support.oracle import exact


def clustered(device, queries, keys, dim=128, clusters=6, in_runs=False, **shape):
    """Each query attends mostly to the keys of its own cluster. They are shuffled, or in runs."""
    q, k, v = (x.float() for x in cases.gaussian("cpu", queries, keys, dim, **shape))
    generator = torch.Generator().manual_seed(2)
    centres = torch.randn(clusters, dim, generator=generator) * (32 / dim) ** 0.25
    for x in (q, k):
        labels = torch.randint(clusters, x.shape[2:3], generator=generator)
        x.mul_(0.5).add_(centres[labels.sort().values if in_runs else labels])
    return [x.to(device, shape.get("dtype") or torch.bfloat16) for x in (q, k, v)]


def block_queries(q, recipe):
    if not cases.architecture_of(q):
        return 128
    plan = explain(q, q, q, **cases.keywords_of(recipe))
    return native_sparse.block_queries(plan, q)


def attend(q, k, v, recipe, **options):
    """The output, LSE, block map and order of a public call."""
    results, run = [], sparse_backend.run_selected

    def spy(*arguments):
        results.append(run(*arguments))
        return results[-1]

    with mock.patch.object(sparse_backend, "run_selected", spy):
        out, lse = sparse_sageattn(q, k, v, return_lse=True, **cases.keywords_of(recipe), **options)
    (result,) = results
    return result._replace(out=out, lse=lse)


def check(q, k, v, recipe, regroup=False, **options):
    """Run a call and, on a GPU, compare its map and its result with the reference's."""
    result = attend(q, k, v, recipe, regroup=regroup, **options)
    assert (result.order is not None) == regroup
    assert result.out.shape == q.shape and result.out.isfinite().all()
    if cases.architecture_of(q):
        assert_matches_reference(result, q, k, v, recipe, **options)
    return result


def assert_matches_reference(result, q, k, v, recipe, **options):
    rows = block_queries(q, recipe)
    assert all(map(is_permutation, result.order or ()))
    name = "fast_int8" if cases.uses_int8_values(q, recipe) else recipe
    options |= {"recipe": name, "order": result.order, "block_queries": rows}
    blocks = reference.sparse(q, k, v, **options)[2]
    assert torch.equal(result.blocks == HIDDEN, blocks == HIDDEN)
    counts = (result.blocks == COMPUTED).sum(-1) - (blocks == COMPUTED).sum(-1)
    # Tiles of nearly equal mass may change places, and a sum of masses may end one tile apart.
    if "max_error" in options or not options.keys() & {"topk", "cdf"}:  # or a budget one tier
        assert (result.blocks != blocks).float().mean() <= 0.1
    else:
        assert (result.blocks != blocks).sum() <= 2 + 0.02 * blocks.numel()
        assert counts.abs().max() <= ("cdf" in options)

    expected = reference.sparse(q, k, v, blocks=result.blocks, **options)
    cases.assert_near_reference(result[:2], expected[:2], recipe)


def is_permutation(order):
    return (order.sort().values == torch.arange(order.shape[2], device=order.device)).all()


def spread(x, order, size, other):
    """The variance of the scores within each run of `size` places, as a share of all of theirs."""
    scores = x.float().take_along_dim(order.long()[..., None], 2) @ other.float().mT
    runs = scores[:, :, : x.shape[2] // size * size].unflatten(2, (-1, size))
    return runs.var(3).mean((2, 3)) / scores.var(2).mean(2)


def assert_as_good_as_the_references(orders, q, k):
    rows = block_queries(q, "fast")
    expected = reference.regroup(q, k, block_queries=rows)
    q, k = (x.nan_to_num(0, 0, 0) for x in (q, k))
    for x, other, size, *pair in zip((q, k), (k, q), (rows, 32), orders, expected, strict=True):
        ours, theirs = (spread(x, each, size, other[:, :, :200]).nan_to_num(0) for each in pair)
        assert is_permutation(pair[0]) and ours <= 1.1 * theirs + 0.01


def error(out, q, k, v, **options):
    return cases.relative_l1(out, exact(q, k, v, **options)[0])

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
    """Run a call and, on a GPU, compare its order, its map and its result with the reference's."""
    result = attend(q, k, v, recipe, regroup=regroup, **options)
    assert (result.order is not None) == regroup
    assert result.out.shape == q.shape and result.out.isfinite().all()
    if cases.architecture_of(q):
        assert_matches_reference(result, q, k, v, recipe, **options)
    return result


def assert_matches_reference(result, q, k, v, recipe, **options):
    rows = block_queries(q, recipe)
    if result.order is not None:
        names = options.keys() & {"attn_mask", "exact_queries", "exact_keys"}
        order = reference.regroup(q, k, block_queries=rows, **{n: options[n] for n in names})
        cases.assert_same_bits(result.order, order)

    name = "fast_int8" if cases.uses_int8_values(q, recipe) else recipe
    options |= {"recipe": name, "order": result.order, "block_queries": rows}
    blocks = reference.sparse(q, k, v, **options)[2]
    assert torch.equal(result.blocks == HIDDEN, blocks == HIDDEN)
    # Tiles of nearly equal mass may change places, and a sum of masses may end one tile apart.
    assert (result.blocks != blocks).sum() <= 2 + 0.02 * blocks.numel()
    counts = (result.blocks == COMPUTED).sum(-1) - (blocks == COMPUTED).sum(-1)
    assert counts.abs().max() <= (0 if "topk" in options and "cdf" not in options else 1)

    expected = reference.sparse(q, k, v, blocks=result.blocks, **options)
    cases.assert_near_reference(result[:2], expected[:2], recipe)


def error(out, q, k, v, **options):
    return cases.relative_l1(out, exact(q, k, v, **options)[0])

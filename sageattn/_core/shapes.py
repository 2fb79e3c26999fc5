"""From any shapes that SDPA takes to the regular ones that every path takes, and on to 4-D.

Regular tensors have one number of dimensions, at least 3, and one batch shape. k and v have the
same heads, which divide q's.
"""

from torch import Tensor

from .types import Shape


def in_hnd(sizes: Shape, tensor_layout: str) -> Shape:
    """A shape, or strides, in HND order."""
    if tensor_layout == "NHD" and len(sizes) > 2:
        return (*sizes[:-3], sizes[-2], sizes[-3], sizes[-1])
    return tuple(sizes)


def swapped(x: Tensor, tensor_layout: str) -> Tensor:
    """A view in HND of a tensor in `tensor_layout`, or the reverse."""
    return x.transpose(-3, -2) if tensor_layout == "NHD" and x.dim() > 2 else x


def heads_of(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


def broadcast(*shapes: Shape) -> Shape | None:
    """As torch.broadcast_shapes, which imports sympy; None if the shapes do not broadcast."""
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] != result[dim] and shape[dim] != 1:
                return None
    return tuple(result)


def batch_and_heads(q: Shape, k: Shape, v: Shape) -> Shape | None:
    """Those of the output; None if the batch shapes do not broadcast."""
    batch, heads = broadcast(q[:-3], k[:-3], v[:-3]), heads_of(q)
    if heads == 1:
        heads = heads_of(v) if heads_of(k) == 1 else heads_of(k)
    return None if batch is None else (*batch, heads)


def are_regular(q: Shape, k: Shape, v: Shape) -> bool:
    if not len(q) == len(k) > 2 or q[:-3] != k[:-3] or k[:-2] != v[:-2]:
        return False
    return q[-3] != 1 or k[-3] == 1


def regular(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of checked HND tensors, unless k and v group their heads in two ways."""
    if are_regular(q.shape, k.shape, v.shape):
        return q, k, v
    *batch, heads = batch_and_heads(q.shape, k.shape, v.shape) or ()
    k_heads, v_heads = heads_of(k.shape), heads_of(v.shape)
    if k_heads != v_heads and k_heads != 1 and v_heads != 1:
        k, v = k.repeat_interleave(heads // k_heads, -3), v.repeat_interleave(heads // v_heads, -3)
    kv_heads = heads_of(v.shape if k_heads == 1 else k.shape)
    return (
        q.expand(*batch, heads, *q.shape[-2:]),
        k.expand(*batch, kv_heads, *k.shape[-2:]),
        v.expand(*batch, kv_heads, *v.shape[-2:]),
    )


def folded(x: Tensor, batch: Shape) -> Tensor:
    """A regular tensor or a mask with one batch dimension: a view where the strides allow one."""
    x = x[(None,) * (max(1, len(batch)) + 3 - x.dim())]
    return x.expand(*batch, -1, -1, -1).flatten(0, -4) if batch else x


def repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """x, which has an entry for each KV head, with one for each of q's heads."""
    dim = q.dim() - 3
    heads, kv_heads = q.shape[dim], x.shape[dim]
    return x if kv_heads == heads else x.repeat_interleave(heads // kv_heads, dim)

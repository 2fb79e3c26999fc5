"""Whether views share memory. Where that is hard to tell, they count as sharing it."""

from torch import Tensor


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """It tells apart the slices of one tensor, such as q, k and v from a fused projection."""
    distance = b.data_ptr() - a.data_ptr()
    if not -_span(b) < distance < _span(a):
        return False
    if a.dtype != b.dtype or a.stride() != b.stride() or distance % a.itemsize:
        return True
    dimensions = sorted(zip(a.stride(), a.shape, b.shape, strict=True), reverse=True)
    return _may_reach(distance // a.itemsize, [x for x in dimensions if x[1:] != (1, 1)])


def overlaps_itself(x: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += (size - 1) * stride
    return False


def _span(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


def _may_reach(distance: int, dimensions: list[tuple[int, int, int]]) -> bool:
    """Whether an index into the first view, less one into the second, can span this distance.

    Each dimension is its stride and its size in both views, and the outermost comes first.
    """
    if not dimensions:
        return distance == 0
    (stride, size, other_size), *inner = dimensions
    if stride <= sum(step * (max(sizes) - 1) for step, *sizes in inner):
        return True
    nearest = distance // stride, distance // stride + 1
    return any(-other_size < n < size and _may_reach(distance - n * stride, inner) for n in nearest)

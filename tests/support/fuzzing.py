"""Recording the native calls that a public call makes, and spoiling their arguments.

All of it works on CPU tensors, so a seed gives the same spoiled call on every device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sageattn._backends.native import attention as native

DTYPES = (
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
SIZES = (0, 1, 2, 3, 8, 16, 63, 64, 65, 128, 129, 257)
INTEGERS = (*SIZES, -1, 4, 2**30, 2**30 + 1, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 1e-300, 1e38, 1e300, math.inf, -math.inf, math.nan)
UNKNOWN_TARGETS = (-1, 1, 91, 9999, 2**32 + 90)  # a known one may take the driver long to compile
MOST_ELEMENTS = 2**22


class NativeCall(NamedTuple):
    op: torch._ops.OpOverload
    arguments: dict


class Recorder(TorchDispatchMode):
    """Keeps each call of one of our ops, with its tensors as they were before it."""

    def __init__(self):
        super().__init__()
        self.calls = []
        native._scratch_bytes.cache_clear()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "sageattn":
            defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
            copies = (x.to("cpu", copy=True) if isinstance(x, Tensor) else x for x in arguments)
            given = dict(zip(defaults, copies, strict=False))  # torch leaves out a last default
            self.calls.append(NativeCall(op, defaults | given))
        return op(*arguments, **keywords or {})


def spoiled(call, rng):
    """The arguments with a few of them spoiled, and what was done to each."""
    arguments, changes = dict(call.arguments), {}
    if rng.random() < 0.3:
        arguments, changes["sizes"] = _resized_together(arguments, rng)
    formals = call.op._schema.arguments
    sound = [x for x in arguments.values() if isinstance(x, Tensor)]
    weights = [3 if "Tensor" in str(formal.type) else 1 for formal in formals]
    for formal in rng.choices(formals, weights, k=rng.choice([0, 1] if changes else [1, 1, 2, 3])):
        if formal.name not in changes:
            arguments[formal.name], changes[formal.name] = _spoil(formal, arguments, sound, rng)
    return arguments, changes


def _spoil(formal, arguments, sound, rng):
    x = arguments[formal.name]
    if isinstance(x, bool):
        return not x, "flipped"
    if isinstance(x, float):
        return rng.choice(FLOATS), "changed"
    if isinstance(x, int):
        nearby = x - 1, x + 1, 2**32 + x
        is_target = formal.name == "target"
        return rng.choice(UNKNOWN_TARGETS if is_target else INTEGERS + 3 * nearby), "changed"
    if x is None or rng.random() < 0.05:
        return rng.choice(sound), "another argument"
    if isinstance(formal.type, torch.OptionalType) and rng.random() < 0.15:
        return None, "left out"
    # Wrong contents pass every check on the host, so they get the most turns.
    mutation = rng.choice([_garbage, _wrong_indices] if rng.random() < 0.3 else _WRONG_FORMS)
    return mutation(x, rng), mutation.__name__[1:]


def _resized_together(arguments, rng):
    """One size changes wherever it stands, and buffers grow, so the call may still be valid."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    old = rng.choice([size for x in tensors.values() if x.dim() > 1 for size in x.shape] or [1])
    new = rng.choice((0, 0, 1, *SIZES) if old > 4 else SIZES[:4])
    result = {name: new if type(x) is int and x == old else x for name, x in arguments.items()}
    for name, x in tensors.items():
        shape = [new if size == old else size for size in x.shape]
        if x.dim() == 1 and len(x) > max(SIZES):
            shape = [4 * len(x)]
        result[name] = _with_shape(x, shape) if math.prod(shape) <= MOST_ELEMENTS else x
    result["target"] = arguments.get("target")
    return {name: result[name] for name in arguments}, f"{old} to {new}"


def _with_shape(x, shape):
    values, count = x.flatten() if x.numel() else x.new_zeros(1), math.prod(shape)
    return values.repeat(count // len(values) + 1)[:count].view(shape)


def _generator(rng):
    return torch.Generator().manual_seed(rng.getrandbits(32))


def _garbage(x, rng):
    noise = torch.empty(x.numel() * x.element_size(), dtype=torch.uint8)
    if rng.random() < 0.7:
        noise.random_(generator=_generator(rng))
    else:
        noise.fill_(rng.choice([0, 1, 0x7F, 0x80, 0xFF]))
    return noise.view(x.dtype).view(x.shape) if x.numel() else x


def _wrong_indices(x, rng):
    """Offsets, lengths, orders and pages that are shuffled, just out of range, or far out."""
    if x.dtype != torch.int32 or x.numel() == 0:
        return _garbage(x, rng)
    values = x.flatten()[torch.randperm(x.numel(), generator=_generator(rng))]
    top = int(values.max())
    for _ in range(rng.randint(0, 3)):
        wrong = rng.choice([-1, -129, top + 1, top + 129, 2**24, 2**30, 2**31 - 1, -(2**31)])
        values[rng.randrange(len(values))] = min(wrong, 2**31 - 1)
    return values.view(x.shape)


def _other_dtype(x, rng):
    return x.to(rng.choice(DTYPES))


def _other_rank(x, rng):
    return rng.choice([x[None], x[..., None], x.flatten(), x.new_zeros(()), *x[:1]])


def _other_size(x, rng):
    shape, dim = list(x.shape), rng.randrange(x.dim())
    shape[dim] = rng.choice([0, 1, max(shape[dim] - 1, 0), shape[dim] // 2, shape[dim] + 1])
    return _with_shape(x, shape)


def _huge(x, rng):
    """Past every limit, or the right size in its low 32 bits."""
    shape, dim = list(x.shape), rng.randrange(x.dim())
    shape[dim] = rng.choice([2**30 + 1, 2**31, 2**32 + shape[dim]])
    return x.narrow(dim, 0, 1).expand(shape) if x.numel() else x


def _transposed(x, rng):
    return x.transpose(rng.randrange(x.dim()), rng.randrange(x.dim()))


def _other_strides(x, rng):
    order = rng.sample(range(x.dim()), x.dim())
    room = torch.empty_permuted([size + rng.choice([0, 0, 1, 8]) for size in x.shape], order)
    return torch.zeros_like(room, dtype=x.dtype)[tuple(map(slice, x.shape))].copy_(x)


def _expanded(x, rng):
    return x.narrow(rng.randrange(x.dim()), 0, 1).expand_as(x) if x.numel() else x


def _misaligned(x, rng):
    offset = rng.choice([1, 2, 4, 8, 16, 64])
    return x.new_zeros(offset + x.numel())[offset:].view(x.shape).copy_(x)


def _on_meta(x, rng):
    return x.to("meta")


def _left_on_the_host(x, rng):
    return x


_WRONG_FORMS = (
    *(_other_dtype, _other_rank, _other_size, _other_size, _huge, _transposed),
    *(_other_strides, _expanded, _misaligned, _on_meta, _left_on_the_host),
)

"""Torch function modes and tensor subclasses meet a patched call as they meet torch's own."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

from sageattn import patch_sdpa, sageattn
from support.cases import gaussian
from support.tracing import compile_whole
from support.witness import recipes_run

BEFORE = F.scaled_dot_product_attention
HANDLED = {}


def saved_now():
    saved = F.scaled_dot_product_attention
    return lambda func: func is saved


def in_a_table(function):
    HANDLED.clear()
    HANDLED[function] = True
    return lambda func: func in HANDLED


# Each is called under the patch, and gives a hook its way to recognize SDPA.
LOOKUPS = {
    "at each call": lambda: lambda func: func is torch.nn.functional.scaled_dot_product_attention,
    "before": lambda: lambda func: func is BEFORE,
    "after": saved_now,
    "native": lambda: lambda func: func is torch._C._nn.scaled_dot_product_attention,
    "either": lambda: lambda func: func is BEFORE or func is F.scaled_dot_product_attention,
    "table before": lambda: in_a_table(BEFORE),
    "table after": lambda: in_a_table(F.scaled_dot_product_attention),
    "name": lambda: lambda func: getattr(func, "__name__", "") == "scaled_dot_product_attention",
}


def doubling_mode(is_sdpa):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return 2 * out if is_sdpa(func) else out

    return Doubling


class Adding(TorchFunctionMode):
    """It doubles the result and adds a number, so that the order of two shows."""

    def __init__(self, target, number):
        super().__init__()
        self.target, self.number = target, number

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return 2 * out + self.number if func is self.target else out


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("how", ["eager", "compiled around", "compiled inside"])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_mode_acts_once_and_what_it_passes_on_is_quantized(device, lookup, how):
    tensors = gaussian(device, 40, 80, 64)

    def under_the_mode(*tensors):
        with mode():
            return inner(*tensors)

    with patch_sdpa():
        mode = doubling_mode(LOOKUPS[lookup]())
        inner = compile_whole(attention) if how == "compiled inside" else attention
        outer = compile_whole(under_the_mode) if how == "compiled around" else under_the_mode
        out = outer(*tensors)
    assert torch.equal(out, 2 * sageattn(*tensors, precision="fast"))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("early", ["outer", "inner"])
def test_modes_keep_their_order(early, is_compiled):
    def nested(*tensors):
        late = F.scaled_dot_product_attention
        outer, inner = (BEFORE, late) if early == "outer" else (late, BEFORE)
        with Adding(outer, 1), Adding(inner, 5):
            return attention(*tensors)

    tensors = gaussian("cpu", 40, 80, 64, dtype=torch.float32)
    expected = 2 * (2 * attention(*tensors) + 1) + 5
    assert torch.equal(nested(*tensors), expected)
    with patch_sdpa():
        assert torch.equal((compile_whole(nested) if is_compiled else nested)(*tensors), expected)


def test_a_mode_that_logs_gets_the_unpatched_call_and_nothing_else(auto_quantizes):
    class Logging(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append((func, types, len(args), list(kwargs or {})))
            return func(*args, **(kwargs or {}))

    calls, (q, k, v) = [], gaussian("cpu", 40, 80, 64)
    for scope in (contextlib.nullcontext, patch_sdpa):
        with scope(), Logging():
            F.scaled_dot_product_attention(q, key=k, value=v, scale=0.5)
    assert calls == [(BEFORE, (), 1, ["key", "value", "scale"])] * 2


def test_a_mode_may_know_one_function_and_call_the_other():
    class Early(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is BEFORE:
                return -F.scaled_dot_product_attention(*args)
            return func(*args, **(kwargs or {}))

    class Late(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                return -BEFORE(*args)
            return func(*args, **(kwargs or {}))

    tensors = gaussian("cpu", 40, 80, 64)
    for mode in (Early, Late):
        with patch_sdpa(), mode():
            out = attention(*tensors)
        assert torch.equal(out, -attention(*tensors))


class ByLocalImport(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        from torch.nn import functional

        return args[2] if func is functional.scaled_dot_product_attention else func(*args)


class ByProperty(TorchFunctionMode):
    @property
    def target(self):
        return getattr(F, "scaled_dot_product_attention", None)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[2] if func is self.target else func(*args)


class ByHelper(TorchFunctionMode):
    """It also counts calls, so that torch's function is in a table of its own."""

    def __init__(self):
        super().__init__()
        self.counts, self.helper = Counter([BEFORE]), ByProperty()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return self.helper.__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("mode", [ByLocalImport, ByProperty, ByHelper])
def test_indirect_look_ups(mode):
    q, k, v = gaussian("cpu", 4, 8, 8)
    with patch_sdpa(), mode():
        assert attention(q, k, v) is v


def test_a_mode_s_own_exact_call_stays_exact(auto_quantizes):
    class Exact(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return sageattn(*args, precision="exact") if func is BEFORE else func(*args)

    tensors = gaussian("cpu", 40, 80, 64)
    with patch_sdpa(), Exact():
        out = attention(*tensors)
    assert torch.equal(out, attention(*tensors))


def test_the_patch_will_not_replace_torch_s_context_parallel(monkeypatch):
    def wrapper(): ...

    wrapper.__module__ = "torch.distributed.tensor.experimental._context_parallel._attention"
    monkeypatch.setattr(F, "scaled_dot_product_attention", wrapper)
    with pytest.raises(RuntimeError, match="before entering context_parallel"):
        patch_sdpa()
    assert F.scaled_dot_product_attention is wrapper


def test_a_mode_that_raises_stays_on_the_stack():
    class Raising(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise KeyError

    tensors = gaussian("cpu", 4, 8, 8)
    with patch_sdpa(), Raising() as mode:
        with pytest.raises(KeyError):
            attention(*tensors)
        assert torch.overrides._get_current_function_mode_stack() == [mode]


def test_a_default_device_does_not_stop_quantizing(device, auto_quantizes):
    tensors = gaussian(device, 40, 80, 64)
    with patch_sdpa(), recipes_run(device) as recipes, torch.device(device):
        attention(*tensors)
    assert recipes == ["fast"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_modes_of_its_own_and_still_records_our_op(strict):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    with patch_sdpa():
        program = torch.export.export(Attention(), (*gaussian("cpu", 40, 80, 64),), strict=strict)
    assert "sageattn._attention" in program.graph_module.code


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_subclass_acts_once(device, lookup, is_compiled):
    q, k, v = gaussian(device, 40, 80, 64)

    def call():
        is_sdpa = LOOKUPS[lookup]()

        class Doubling(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                out = super().__torch_function__(func, types, args, kwargs)
                return 2 * out if is_sdpa(func) else out

        # torch's other backends fail on such a subclass without the patch too.
        function = compile_whole(attention, "eager") if is_compiled else attention
        return function(q, k.as_subclass(Doubling), v).as_subclass(torch.Tensor)

    with patch_sdpa():
        out = call()
    once = 2 * attention(q, k, v)
    # Compiled by torch 2.11, a subclass that knows torch's function acts twice, patched or not.
    assert torch.equal(out, once) or (is_compiled and torch.equal(out, call()))


def test_torch_s_own_subclasses_work():
    q, k, v = gaussian("cpu", 40, 80, 64, dtype=torch.float32)
    jagged = torch.nested.nested_tensor([x[0].transpose(0, 1) for x in (q, k)], layout=torch.jagged)
    jagged = jagged.transpose(1, 2)

    def both():
        biased = F.scaled_dot_product_attention(q, k, v, causal_lower_right(40, 80))
        return biased, attention(jagged, jagged, jagged).values()

    expected = both()
    with patch_sdpa():
        torch.testing.assert_close(both(), expected, atol=0, rtol=0)

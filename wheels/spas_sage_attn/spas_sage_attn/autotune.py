"""SpargeAttn's attention module, which keeps thresholds for each head, and its checkpoints."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sageattn import sageattn, sparse_sageattn
from sageattn._integrations import compat

from ._adapters import Result, in_half
from .core import spas_sage2_attn_meansim_cuda

# What a checkpoint holds for each head, and the values that tuning starts from.
_THRESHOLDS = {
    "is_sparse": True,
    "cdfthreshd": 0.0,
    "simthreshd1": -1.0,
    "simthreshd2": 0.0,
    "pvthreshd": 50.0,
}
_SIM_RULES = ("l1", "cosine", "rmse")
_BISECTIONS = 10


class SparseAttentionMeansim(nn.Module):
    """SpargeAttn's rule with tuned or loaded thresholds; until it has some, sageattn's default.

    `sim_rule` names the limit that tuning keeps to: `l1`, `cos_sim` or `rmse`. There is no PV skip,
    so the other arguments have no effect, and `pvthreshd` is only loaded and saved.
    """

    cdfthreshd: Tensor | None
    simthreshd1: Tensor | None

    def __init__(
        self,
        sim_rule: str = "l1",
        l1: float = 0.07,
        pv_l1: float = 0.08,
        cos_sim: float = 0.98,
        rmse: float = 0.07,
        rearrange_kwargs: dict[str, Any] | None = None,
        tune_pv: bool = True,
    ) -> None:
        super().__init__()
        if sim_rule not in _SIM_RULES:
            raise ValueError(f"sim_rule must be one of {_SIM_RULES}; got {sim_rule!r}")
        self.sim_rule, self.l1, self.cos_sim, self.rmse = sim_rule, l1, cos_sim, rmse
        for name in _THRESHOLDS:
            self.register_buffer(name, None)

    @torch.no_grad()
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        tensor_layout: str = "HND",
        tune_mode: bool = False,
        smooth_k: bool = True,
        return_sparsity: bool = False,
    ) -> Result:
        """With `tune_mode` or the variable TUNE_MODE, fit the thresholds and attend exactly."""
        q, k, v = in_half(q, k, v)
        options: dict[str, Any] = {
            "attn_mask": mask,
            "is_causal": is_causal,
            "scale": scale,
            "tensor_layout": tensor_layout,
        }
        by_rule = functools.partial(
            spas_sage2_attn_meansim_cuda, q, k, v, attention_sink=True, **options
        )
        if tune_mode or os.environ.get("TUNE_MODE"):
            exact: Any = sageattn(q, k, v, precision="exact", **options)
            self._tune(by_rule, exact, tensor_layout)
            return (exact, 0.0) if return_sparsity else exact
        if self.cdfthreshd is not None:
            return by_rule(
                simthreshd1=self.simthreshd1,
                cdfthreshd=self.cdfthreshd,
                return_sparsity=return_sparsity,
            )
        out, density = sparse_sageattn(q, k, v, return_density=True, **options)
        return (out, 1 - float(density.mean())) if return_sparsity else out

    def _tune(self, by_rule: Callable[..., Any], exact: Tensor, tensor_layout: str) -> None:
        """Raise each head's cdfthreshd, if need be, until this input keeps to the limit too."""

        def by_head(x: Tensor) -> Tensor:
            return compat.swapped(x, tensor_layout).transpose(0, 1).flatten(1).float()

        expected = by_head(exact)
        if self.cdfthreshd is None:
            for name, value in _THRESHOLDS.items():
                setattr(self, name, torch.full((len(expected),), value, device=exact.device))
        assert self.cdfthreshd is not None
        low = self.cdfthreshd.to(expected)
        high = torch.ones_like(low)
        for step in range(_BISECTIONS + 1):
            trial = (low + high) / 2 if step else low
            out = by_head(by_rule(simthreshd1=self.simthreshd1, cdfthreshd=trial))
            is_close = self._is_close(out, expected)
            low, high = low.where(is_close, trial), trial.where(is_close, high)
        self.cdfthreshd = high

    def _is_close(self, out: Tensor, expected: Tensor) -> Tensor:
        if self.sim_rule == "cosine":
            return torch.cosine_similarity(out, expected) > self.cos_sim
        if self.sim_rule == "rmse":
            return (out - expected).square().mean(1).sqrt() < self.rmse
        return (out - expected).abs().sum(1) < self.l1 * expected.abs().sum(1)


def extract_sparse_attention_state_dict(
    model: nn.Module, verbose: bool = False
) -> dict[str, Tensor]:
    """The thresholds of every SparseAttentionMeansim in a model."""
    return {
        key: value
        for key, module, name in _slots(model)
        if (value := getattr(module, name)) is not None
    }


def load_sparse_attention_state_dict(
    model: nn.Module,
    saved_state_dict: dict[str, Tensor],
    multigpu: bool = False,
    verbose: bool = False,
) -> nn.Module:
    """Give a model's modules their saved thresholds, which SpargeAttn may have tuned."""
    device = next((parameter.device for parameter in model.parameters()), None)
    slots = [slot for slot in _slots(model) if slot[0] in saved_state_dict]
    if saved_state_dict and not slots:
        raise ValueError("no saved threshold belongs to a SparseAttentionMeansim of this model")
    for key, module, name in slots:
        setattr(module, name, saved_state_dict[key].detach().to(device, copy=True))
    return model


def _slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in model.named_modules():
        if isinstance(module, SparseAttentionMeansim):
            yield from ((f"{path}.{name}".lstrip("."), module, name) for name in _THRESHOLDS)

"""`enable`, `disable` and `register`: switching one model of diffusers or transformers."""

import contextlib
import importlib
import logging
import warnings
from typing import Any

from .._core import checks
from .schedule import Schedule

_HOSTS = ("diffusers", "transformers")
_OF_SPARSITY = ("sparse_steps", "dense_layers", "plan_steps", "min_tokens")
_UNDO = "_sageattn_undo"  # an enabled model's attribute


def enable(model: Any, **settings: Any) -> list[str]:
    """Run this model's attention through sageattn, and no other model's.

    Args:
        model: a pipeline or a model of diffusers, or a model of transformers. In a pipeline only
            the denoisers change. Enabling a model again replaces its settings.
        precision: the recipe to use where quantizing pays, in place of SAGEATTN_PRECISION.
        sparse: in place of SAGEATTN_SPARSE. True runs long self-attention as `sparse_sageattn`
            does by default, a fraction runs it with that `topk`, and False keeps it dense.
        max_error: the error that a sparse call may add. Giving it switches sparsity on.
        sparse_steps: the (start, end) of the sparse denoising steps, as fractions of all steps.
        dense_layers, exact_layers: the numbers of layers that are never sparse, or never quantized.
        plan_steps: the number of steps for which a layer uses one sparse plan.
        min_tokens: shorter self-attention stays dense.

    Returns:
        The names of the layers, in the order of their numbers.
    """
    schedule, host = Schedule(**settings), _host_of(model)
    modules = host.models_in(model, schedule.settings)
    names = [host.layer_names(module) for module in modules]
    schedule.settings.check_layers(max(map(len, names)))
    if not schedule.settings.sparse and (idle := [x for x in _OF_SPARSITY if x in settings]):
        warnings.warn(f"sageattn's `{idle[0]}` has no effect without `sparse`", stacklevel=2)
    disable(model)
    for module in modules:
        with contextlib.ExitStack() as undo:
            host.attach(module, model, schedule, undo)
            setattr(module, _UNDO, undo.pop_all())
    logging.getLogger("sageattn").info(
        "sageattn is enabled for %s: %s", type(model).__name__, schedule.settings
    )
    return list(max(names, key=len))


def disable(model: Any) -> None:
    """Undo `enable`. It does nothing to a model that is not enabled."""
    for module in _host_of(model).models_in(model):
        if undo := vars(module).pop(_UNDO, None):
            undo.close()


def register(host: str) -> None:
    """Teach "diffusers" or "transformers" the name "sageattn" for an attention backend."""
    _module_of(checks.choice("host", host, _HOSTS)).register()


def _host_of(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    for host in _HOSTS:
        if host in packages:
            return _module_of(host)
    raise TypeError(
        f"expected a pipeline or model of diffusers, or a model of transformers; got a "
        f"{type(model).__name__}. sageattn.patch_sdpa() serves any other model"
    )


def _module_of(host: str) -> Any:
    return importlib.import_module(f".for_{host}", __package__)

"""The little of ComfyUI that the node pack uses, for tests that have no checkout of it."""

import functools
from types import SimpleNamespace

import torch


class Patcher:
    def __init__(self, wrappers=(), attachments=()):
        self.model, self.wrappers, self.attachments = self, dict(wrappers), dict(attachments)
        self.set_attachments, self.get_attachment = (
            self.attachments.__setitem__,
            self.attachments.get,
        )

    def clone(self):
        return Patcher(self.wrappers, self.attachments)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = (*self.wrappers.get((kind, key), ()), wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def wrapped(self, kind, function):
        for wrapper in self.wrappers.get((kind, "sageattn"), ()):
            function = functools.partial(wrapper, function)
        return function

    def sample(self, forward, steps=1, text=None, **options):
        """Calls `forward(transformer_options)` once for each step, and returns the last result."""
        sigmas = torch.linspace(1, 0, steps + 1)
        one_pass = self.wrapped("apply_model", lambda *arguments: forward(arguments[5]))
        options |= {"sample_sigmas": sigmas, "uuids": ["positive"]}

        def loop():
            return [one_pass(None, x[None], None, text, None, options) for x in sigmas[:-1]][-1]

        return self.wrapped("outer_sample", loop)()


class Container:
    def __init__(self, tensor):
        self.held = [tensor]
        self.take = self.held.pop


def attention(q, k, v, heads, transformer_options, **keywords):
    """As a model calls it. Containers are unpacked unless the override takes them."""
    override = transformer_options["optimized_attention_override"]
    keywords["transformer_options"] = transformer_options
    if isinstance(q, Container):
        if hasattr(override, "container_function"):
            return override.container_function(q, k, v, heads, **keywords)
        q, k, v = q.take(), k.take(), v.take()
    return override(None, q, k, v, heads, **keywords)


def _own_attention(
    q, k, v, _heads, mask, _precision, skip_reshape, skip_output_reshape, **keywords
):
    assert skip_reshape and skip_output_reshape
    of_sdpa = {name: keywords[name] for name in ("scale", "enable_gqa") if name in keywords}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **of_sdpa)


def modules(output_folder):
    """For sys.modules."""
    kinds = SimpleNamespace(OUTER_SAMPLE="outer_sample", APPLY_MODEL="apply_model")
    return {
        "comfy": SimpleNamespace(
            model_management=SimpleNamespace(pytorch_attention_enabled=lambda: True)
        ),
        "comfy.ldm.modules": SimpleNamespace(
            attention=SimpleNamespace(attention_pytorch=_own_attention)
        ),
        "comfy.patcher_extension": SimpleNamespace(WrappersMP=kinds),
        "folder_paths": SimpleNamespace(
            get_output_directory=lambda: output_folder,
            get_save_image_path=lambda _, root: (root / "sageattn", "report", 1, "sageattn", ""),
        ),
    }

"""The two nodes' inputs and outputs.

Saved workflows hold the inputs' names, their order and the choices' names. Add a new input at the
end, as an optional one, and never rename, move or remove one.
"""

import logging
import re
import sys
from pathlib import Path
from typing import Any

KEY = "sageattn"  # of what we attach to a model
_CATEGORY = "model/patch"


def _number(kind: str, default: float, least: float, most: float, step: float, tip: str) -> Any:
    return kind, {"default": default, "min": least, "max": most, "step": step, "tooltip": tip}


def _choice(choices: list[str], tip: str) -> Any:
    return choices, {"default": choices[0], "tooltip": tip}


def _switch(default: bool, tip: str) -> Any:
    return "BOOLEAN", {"default": default, "tooltip": tip}


def _layers(tip: str) -> Any:
    return "STRING", {"default": "", "tooltip": f"{tip} Count from 0, as in '0, 1, 38-39'."}


_INPUTS = {
    "model": ("MODEL", {"tooltip": "The diffusion model. Other users of it are not affected."}),
    "precision": _choice(
        ["auto", "fast", "accurate", "exact"],
        "auto and fast use 8 bits for long attention. accurate is slower and has less error. "
        "exact quantizes and skips nothing: use it to see whether a bad picture comes from us.",
    ),
    "sparsity": _choice(
        ["off", "auto", "topk"],
        "Skip the parts of long attention that matter least. auto skips as much as max_error "
        "allows. topk computes a fixed share. Compare the result with off.",
    ),
    "max_error": _number(
        "FLOAT", 0.01, 0.001, 0.5, 0.001,
        "With sparsity auto only: the error that skipping may add. Higher is faster and worse.",
    ),
    "topk": _number(
        "FLOAT", 0.5, 0.01, 0.99, 0.01,
        "With sparsity topk only: the share of attention to compute. Lower is faster and worse.",
    ),
    "sparse_start": _number(
        "FLOAT", 0.2, 0.0, 1.0, 0.01,
        "The share of each sampler's steps that stays dense at the start, while the picture is "
        "laid out. Use 0 for a sampler that goes on from another.",
    ),
    "sparse_end": _number(
        "FLOAT", 1.0, 0.0, 1.0, 0.01, "After this share of the steps, attention is dense again."
    ),
    "dense_layers": _layers("Layers that are never sparse."),
    "exact_layers": _layers("Layers that are never quantized or sparse."),
    "plan_steps": _number(
        "INT", 4, 1, 1000, 1,
        "The steps for which a layer keeps its sparse plan. More is faster. 1 keeps no plan, "
        "which saves GPU memory.",
    ),
    "min_tokens": _number("INT", 8192, 1, 2**30, 1, "Shorter attention stays dense."),
    "free_inputs": _switch(
        True,
        "Free the inputs of long dense attention early, where ComfyUI allows it. That lowers the "
        "peak of GPU memory. Off is faster, if you have memory to spare.",
    ),
    "report": _switch(False, "Measure attention for the report node. It slows sampling."),
}  # fmt: skip


class SageAttnModel:
    DESCRIPTION = "Runs this model's attention with sageattn: quantized, and sparse if you wish."
    CATEGORY = _CATEGORY
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for a sampler and for the report node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": _INPUTS}

    def patch(
        self,
        model: Any,
        precision: str,
        sparsity: str,
        max_error: float,
        topk: float,
        sparse_start: float,
        sparse_end: float,
        dense_layers: str,
        exact_layers: str,
        plan_steps: int,
        min_tokens: int,
        free_inputs: bool,
        report: bool,
    ) -> tuple[Any]:
        try:  # not at start-up, so that workflows still open and the message reaches the browser
            from sageattn import Schedule
        except ImportError as error:
            raise ImportError(
                f"The sageattn package is missing or cannot be used ({error}). Download the "
                f'sageattn wheel for your system, run `"{sys.executable}" -m pip install '
                "--force-reinstall --no-deps` with that file's path, and restart ComfyUI."
            ) from None
        from .model_patch import ModelPatch

        sparsity = "off" if precision == "exact" else sparsity
        schedule = Schedule(
            precision=None if precision == "auto" else precision,
            sparse={"off": False, "auto": True, "topk": topk}[sparsity],
            max_error=max_error if sparsity == "auto" else None,
            sparse_steps=(sparse_start, sparse_end),
            dense_layers=_parsed("dense_layers", dense_layers),
            exact_layers=_parsed("exact_layers", exact_layers),
            plan_steps=plan_steps,
            min_tokens=min_tokens,
        )
        return (ModelPatch(schedule, free_inputs, report).applied_to(model, KEY),)


class SageAttnReport:
    DESCRIPTION = (
        "Shows what attention did in the model's last sampling: its paths, the time saved and the "
        "error. It saves a table, JSON and a picture in the output folder."
    )
    CATEGORY = _CATEGORY
    FUNCTION = "show"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "STRING")
    RETURN_NAMES = ("latent", "table")
    OUTPUT_TOOLTIPS = ("The latent, unchanged.", "The table, for a Preview as Text node.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        model = "MODEL", {"tooltip": "The model from the sageattn node, with its report on."}
        latent = "LATENT", {"tooltip": "The sampler's output, which makes this node wait for it."}
        return {"required": {"model": model, "latent": latent}}

    def show(self, model: Any, latent: Any) -> dict[str, Any]:
        import folder_paths

        patch, pictures = model.get_attachment(KEY), []
        if patch is None or patch.report is None:
            table = (
                "There is no report. Switch on `report` in the node Model Attention (sageattn), "
                "and connect its model to both the sampler and this node."
            )
        else:
            folder, name, counter, subfolder, _ = folder_paths.get_save_image_path(
                "sageattn/report", folder_paths.get_output_directory()
            )
            table, files = (
                str(patch.report),
                patch.report.save(Path(folder, f"{name}_{counter:05}_")),
            )
            place = {"subfolder": subfolder, "type": "output"}
            pictures = [{"filename": x.name, **place} for x in files if x.suffix == ".png"]
            logging.getLogger("sageattn").info("sageattn's report:\n%s", table)
        return {"ui": {"text": [table], "images": pictures}, "result": (latent, table)}


def _parsed(name: str, text: str) -> list[int]:
    layers: list[int] = []
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(\d{1,4})(?: *- *(\d{1,4}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise ValueError(f"{name} must be numbers and ranges, as in '0, 38-39'; got {part!r}")
        layers += span
    return layers

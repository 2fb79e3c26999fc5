"""The error of trained models' final outputs under `sageattn.enable`, against float32 with SDPA.

With no GPU the reference runs in place of the kernels, and the video model takes about an hour.
It needs transformers, and for the video also what capture_activations.py needs.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import sageattn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DENSE: dict[str, dict[str, Any]] = {
    "SDPA": {"precision": "exact"},
    "accurate": {"precision": "accurate"},
    "fast": {"precision": "fast"},
}
SPARSE = {
    "fast, sparse=True": {"precision": "fast", "sparse": True},
    "fast, sparse=0.5": {"precision": "fast", "sparse": 0.5},
}


def compare(
    model: Any,
    run: Callable[[], Tensor],
    rows: dict[str, dict[str, Any]],
    describe: Callable[[Tensor, Tensor], str],
) -> None:
    """The model computes in float32 but for attention, so that all of the error is attention's."""
    exact = run()
    print("float32:", describe(exact, exact), flush=True)
    for name, settings in rows.items():
        sageattn.enable(model, **settings)
        with AttentionInBfloat16(), sageattn.Report() as report:
            out = run()
        error = (out - exact).abs().sum() / exact.abs().sum()
        print(f"\n{name}: relative L1 {error:.2%}, {describe(out, exact)}\n{report}", flush=True)


class AttentionInBfloat16(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return func(*(x.bfloat16() for x in args), **kwargs).float()
        return func(*args, **(kwargs or {}))


def language_model(tokens: int, dtype: torch.dtype) -> tuple[Any, Tensor]:
    """With so many tokens of a licence and of Python code."""
    name, licence = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "LICENSE"
    words = " ".join(licence.read_text().split()) + Path(argparse.__file__).read_text()
    ids = torch.tensor(
        [AutoTokenizer.from_pretrained(name)(words, verbose=False)["input_ids"][:tokens]]
    ).to(DEVICE)
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE), ids


def text(tokens: int) -> None:
    model, ids = language_model(tokens, torch.float32)

    def describe(logits: Tensor, exact: Tensor) -> str:
        perplexity = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]).exp()
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        return f"perplexity {perplexity:.3f}, the same top token at {same:.1%} of places"

    compare(model, lambda: model(ids, use_cache=False).logits[0], DENSE, describe)


def video(path: str) -> None:
    from capture_activations import frames_of

    frames = frames_of(path).to(DEVICE)
    model = AutoModel.from_pretrained("facebook/vjepa2-vitl-fpc64-256").to(DEVICE)

    def describe(features: Tensor, exact: Tensor) -> str:
        return f"mean cosine of a token {torch.cosine_similarity(features, exact, 1).mean():.5f}"

    def run() -> Any:
        return model(frames, skip_predictor=True).last_hidden_state[0]

    compare(model, run, DENSE | SPARSE, describe)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", metavar="CLIP", help="run V-JEPA 2 on it, in place of SmolLM2")
    parser.add_argument("--tokens", type=int, default=4096, help="of SmolLM2's text")
    arguments = parser.parse_args()
    with torch.no_grad():
        video(arguments.video) if arguments.video else text(arguments.tokens)

"""The error that each recipe may have, by its label. A new recipe needs one row here."""

import torch

from sageattn._core.recipes import RECIPES

# RELATIVE_L1 is against the oracle, on Gaussians.
# REFERENCE_L1 is against the reference, which a kernel leaves only where a value lies on a rounding
# boundary. Hopper's FP8 products also truncate their sums, and that of "exact" does not round P.
# The worst errors are of any call: in the output, as a share of V's largest entry, and in the LSE.
_ROWS = {
    "fast": (0.045, 0.002, 0.08, 0.15),
    "accurate": (0.014, 0.0005, 0.02, 0.15),
    "fp8": (0.045, 0.004, 0.08, 0.5),
    "exact": (0.004, 0.003, 0.008, 0.004),
}
RELATIVE_L1, REFERENCE_L1, WORST_ERROR, WORST_LSE_ERROR = (
    dict(zip(_ROWS, column, strict=True)) for column in zip(*_ROWS.values(), strict=True)
)
COSINE = {name: recipe.lowest_cosine for name, recipe in RECIPES.items()}
LSE_TOLERANCE = {name: recipe.lse_tolerance for name, recipe in RECIPES.items()}

# Of each entry of an unquantized kernel's output, both absolute and relative.
ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 2e-2}

"""sageattn's nodes for ComfyUI."""

import sys
from pathlib import Path

from .nodes import SageAttnModel, SageAttnReport

# A release's archive has the package here. One that pip has installed comes first.
sys.path.append(str(Path(__file__).with_name("bundled")))

# Saved workflows hold these two names.
NODE_CLASS_MAPPINGS = {"SageAttnModel": SageAttnModel, "SageAttnReport": SageAttnReport}
NODE_DISPLAY_NAME_MAPPINGS = {
    "SageAttnModel": "Model Attention (sageattn)",
    "SageAttnReport": "Attention Report (sageattn)",
}

"""The facts that a bug report needs."""

import json
import platform

import torch

from .. import __version__
from .._backends.native import library
from .._plan import cost
from . import tune


def facts() -> dict[str, str]:
    build = json.loads((library.NATIVE / "build.json").read_text())
    compilers = [f"{name} {build[name]}" for name in ("nvcc", "clang") if build.get(name)]
    found = {
        "sageattn": f"{__version__} in {library.NATIVE.parent}",
        "built with": ", ".join([*compilers, build["cxx"]]),
        "kernels": ", ".join(path.stem for path in library.CODE_OBJECTS),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda}, HIP {torch.version.hip})",
        "python": f"{platform.python_version()} on {platform.platform()}",
    }
    gpus = {f"GPU {index}": _describe_gpu(index) for index in range(torch.cuda.device_count())}
    return found | (gpus or {"GPU": "none that torch can use"})


def run() -> int:
    for name, value in facts().items():
        print(f"{name + ':':12}{value}")
    return 0


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    device = torch.device("cuda", index)
    name, target, *_ = hardware = library.hardware_of(device)
    served = f"runs the {target.name} kernels" if target else "has no kernels and gets SDPA"
    lines = [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {name}, {served}"]
    if target and not target.cost_model:
        lines += tune.stored_results(hardware, device) or [cost.NOT_TIMED]
    return f"\n{'':12}".join(lines)

"""Some builds of SpargeAttn have a module of kernels for each architecture."""

from ._qattn import *  # noqa: F403

"""Serving other programs: the patch of torch's SDPA, and the compatibility packages."""

"""What a plan can run on: our kernels, or torch's SDPA."""

"""The names of the original's Triton kernels and quantizers. None of them needs Triton here."""

"""The public functions: their signatures, and the errors of their arguments."""

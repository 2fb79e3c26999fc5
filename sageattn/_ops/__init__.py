"""Running checked calls, eagerly or as one traced op each, on the path that a plan names."""

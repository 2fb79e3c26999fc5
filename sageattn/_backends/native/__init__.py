"""The only callers of the native ops. They allocate every tensor that a kernel writes."""

"""The one error that the build raises on purpose."""


class BuildError(Exception):
    """A failure whose message gives cause and remedy, and so is shown without a traceback."""

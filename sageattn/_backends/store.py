"""What has been measured on a GPU, kept in the user's cache folder for later processes.

Each entry is a file that is replaced whole, so processes may share the folder. A file that cannot
be read or written counts as missing.
"""

import contextlib
import hashlib
import json
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._core import settings
from .native import library

_MOST_BYTES = 2**16
_FAILURES = OSError, ValueError, RuntimeError  # the last if the user has no home folder
_is_ignored = threading.Event()


def load(device: torch.device, subject: object) -> Any:
    """None unless `save` wrote it, for the same card, driver, torch and sageattn."""
    if _is_ignored.is_set():
        return None
    key = _key(device, subject)
    with contextlib.suppress(*_FAILURES), _path(key).open(encoding="utf-8") as file:
        digest, text = file.read(_MOST_BYTES).split("\n")
        return json.loads(text) if digest == _digest(key + text) else None
    return None


def save(device: torch.device, subject: object, value: object) -> None:
    key, text = _key(device, subject), json.dumps(value)
    with contextlib.suppress(*_FAILURES):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_text(f"{_digest(key + text)}\n{text}", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Inside, all is measured again."""
    _is_ignored.set()
    try:
        yield
    finally:
        _is_ignored.clear()


def _key(device: torch.device, subject: object) -> str:
    return repr((library.identity_of(device), subject))


def _path(key: str) -> Path:
    return settings.cache_folder().expanduser() / _digest(key)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

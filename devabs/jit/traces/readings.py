"""Stores what was read from a wrapper, which takes as long to read again as all else that a stored frame needs."""

import logging
import pickle
from pathlib import Path

import torch

from devabs.frontend.reader.wrapper import Reading
from devabs.jit.traces import folder
from devabs.pipeline import cache


def load(key: object) -> Reading | None:
    return pickle.loads(data) if (data := cache.load_bytes(_path(key))) else None


def store(key: object, reading: Reading) -> None:
    if path := _path(key):
        cache.store_bytes(path, pickle.dumps(reading))


def _path(key: object) -> Path | None:
    try:
        root = folder.root() if key else None
    except OSError as error:
        logging.getLogger("devabs").info("each process reads its wrappers: %s", error)
        return None
    return root and root / "readings" / cache.digest(key, folder.makers(), torch.__version__)

"""The exported file: safetensors, with the description in its metadata.

Each weight and each piece of code is one row of bytes, with a checksum. Nothing is compressed, and nothing in the file
names a path.
"""

import json
import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from devabs.aot import format1, format2, requirements, shared_weights
from devabs.aot.contents import Contents
from devabs.compat.tensors import flat, span
from devabs.errors import ExportError, UsageError

FORMAT = 2
_DECODERS = {"1": format1.decode, "2": format2.decode}


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path names a file, and cannot be a {type(path).__name__}.")
    return Path(path)


def check_writable(path: Path) -> None:
    target = path.resolve()
    if (target.exists() and not target.is_file()) or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ExportError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def write(path: Path, contents: Contents, torch_device: str, weights: Sequence[torch.Tensor]) -> None:
    description, blobs = format2.encode(contents)
    rows = {f"code.{n}": torch.frombuffer(bytearray(blob), dtype=torch.uint8) for n, blob in enumerate(blobs)}
    for number, weight in enumerate(weights):
        rows[f"weight.{number}"] = flat(weight.detach()).to("cpu", copy=True).view(torch.uint8)
    manifest = {
        "ties": requirements.of_this_process(any(each.libraries for each in (contents, *contents.others))),
        "torch_device": torch_device,
        "checksums": {name: zlib.crc32(row.numpy().data) for name, row in rows.items()},
        "contents": description,
    }
    text, target = json.dumps(manifest, separators=(",", ":")), path.resolve()
    metadata = {"devabs_format": str(FORMAT), "manifest": text, "checksum": str(zlib.crc32(text.encode()))}
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".devabs-") as scratch:
            (written := Path(scratch, "file")).touch()
            mode = (target if target.exists() else written).stat().st_mode
            safetensors.torch.save_file(rows, written, metadata)
            with written.open("r+b") as opened:  # Windows flushes only what is open for writing.
                os.fsync(opened.fileno())
            written.chmod(mode)
            written.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise ExportError(f"Cannot write {path}: {error}. Any older file there is unchanged.") from error


class Stored:
    """An open file that is whole as far as it has been read, and that this process can run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.is_file():
            raise ExportError(f"There is no file {path}. Name one that devabs.export wrote.")
        try:
            self._file: Any = safetensors.safe_open(path, "pt")
        except OSError as error:
            raise ExportError(f"Cannot read {path}: {error}. Check its permissions.") from error
        except safetensors.SafetensorError as error:
            raise self._error(f"is cut short, or was not written by devabs.export ({error})") from error
        metadata, self._rows = self._file.metadata() or {}, set(self._file.keys())
        if "devabs_format" not in metadata:
            raise self._error("is a safetensors file that devabs.export did not write")
        if (version := metadata["devabs_format"]) not in _DECODERS:
            raise ExportError(f"{path} has format {version:.20}, and this devabs reads up to {FORMAT}. Upgrade devabs.")
        if str(zlib.crc32(metadata.get("manifest", "").encode())) != metadata.get("checksum"):
            raise self._error("is damaged: its description does not match its checksum")
        try:
            manifest = json.loads(metadata["manifest"])
            if problem := requirements.unmet(manifest["ties"]):
                raise ExportError(f"{path} {problem}. Export it again here, or load it where it was exported.")
            self.torch_device: str = manifest["torch_device"]
            self._checksums = manifest["checksums"]
            count = sum(name.startswith("code.") for name in self._checksums)
            blobs = [self._row(f"code.{number}").numpy().tobytes() for number in range(count)]
            self.contents = _DECODERS[version](manifest["contents"], blobs)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._error(f"is damaged: its description cannot be read ({error!r})") from error

    def _error(self, problem: str) -> ExportError:
        return ExportError(f"{self._path} {problem}. Copy it again, or export it again.")

    def _row(self, name: str) -> torch.Tensor:
        row = self._file.get_tensor(name) if name in self._rows else None
        if row is None or row.dtype != torch.uint8 or zlib.crc32(row.numpy().data) != self._checksums.get(name):
            raise self._error(f"is damaged: {name} does not match its checksum")
        return row

    def weights(self, place: torch.device) -> list[torch.Tensor]:
        """Return the weights in memory of their own, which is no more than they take in the file."""
        found = []
        for number, (_, (dtype, shape, strides, on_host), _) in enumerate(self.contents.weights):
            row = self._row(f"weight.{number}")
            if row.shape != (span(torch.empty_strided(shape, strides, device="meta")) * dtype.itemsize,):
                raise self._error(f"is damaged: weight.{number} is not of the size that its layout needs")
            memory = row.to("cpu" if on_host else place, copy=True)
            found.append(memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), 0, shape, strides))
        try:
            for group in self.contents.shared:
                shared_weights.join(found, group)
        except (LookupError, TypeError, ValueError) as error:
            raise self._error(f"is damaged: its description cannot be read ({error!r})") from error
        return found

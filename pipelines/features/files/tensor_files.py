"""Opening torch, NumPy and safetensors files. No pickled code is run."""

import argparse
import datetime
import decimal
import json
import pathlib
import pickle
import re
import shutil
import tempfile
import threading
import types
import uuid
import weakref
import zipfile
import zlib
from typing import Any

import numpy as np
import safetensors
import torch
from pyarrow import fs

from pipelines.base.errors import DataError
from pipelines.base.process_state import cached_for_the_call
from pipelines.storage.location import Location
from pipelines.storage.shard import fingerprint, read_errors

MALFORMED = (ValueError, RuntimeError, EOFError, KeyError, IndexError, zipfile.BadZipFile, zlib.error)
LOAD_WHOLE_BYTES = 64 << 20
COPY_BYTES = 8 << 20
_ALLOWING = threading.Lock()  # torch keeps one list of allowed types for the whole process


def load_tensors(file: Location) -> Any:
    """The file's content, with large arrays mapped and not read."""
    with read_errors(file, *MALFORMED, safetensors.SafetensorError):
        copy = _private_copy(file, fingerprint(file, file.info()))
        path = copy.path
        suffix = file.name.lower().rpartition(".")[2]
        if suffix == "npy":
            return _load_array(path, file, "its array")
        if suffix == "npz":
            return _load_npz(path, file)
        if suffix == "safetensors":
            return _load_safetensors(path)
        return _load_torch(path, file)


class _NamelessFile:
    """It goes with the last thing that holds or maps it, even if we are killed."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.path = f"/proc/self/fd/{self.file.fileno()}"
        weakref.finalize(self, self.file.close)


@cached_for_the_call(maxsize=1)
def _private_copy(file: Location, version: str) -> _NamelessFile:
    """Mapping the user's own file would end this process, without a word, if it were rewritten meanwhile."""
    copy = _NamelessFile()
    if file.is_local:
        shutil.copyfile(file.path, copy.path)  # within the kernel
    else:
        fs.copy_files(file.path, copy.path, source_filesystem=file.filesystem)
    return copy


def _load_safetensors(path: str) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as content:
        metadata = content.metadata() or {}
        notes = {key: _from_json(text) for key, text in metadata.items() if key != "format"}
        tensors = {key: content.get_tensor(key) for key in content.keys()}  # noqa: SIM118 (not a dict)
    return notes | tensors


def _from_json(text: str) -> Any:
    return json.loads(text) if text.startswith("[") else text


def _load_array(path: str, file: Location, name: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        _refuse_objects(error, file, name)
        raise


def _load_npz(path: str, file: Location) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as content:
                if member.file_size > LOAD_WHOLE_BYTES:
                    unpacked = _NamelessFile()
                    shutil.copyfileobj(content, unpacked.file, COPY_BYTES)
                    unpacked.file.flush()
                    arrays[name] = _load_array(unpacked.path, file, name)
                    continue
                try:
                    arrays[name] = np.lib.format.read_array(content)
                except ValueError as error:
                    _refuse_objects(error, file, name)
                    raise
    return arrays


def _refuse_objects(error: ValueError, file: Location, name: str) -> None:
    if "object" in str(error).lower():
        raise DataError(
            f"{file} holds {name} as Python objects, and loading those could run code.",
            "Save text with .astype(str), and numbers as one regular array; rows of different lengths go in Parquet.",
        ) from error


def _plain_types() -> list[Any]:
    """What checkpoints often hold beside tensors. Making one runs no code of the file's choosing."""
    numpy_makers = (np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0])
    numpy_1_names = [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in numpy_makers]  # type: ignore[union-attr]
    dtypes = [getattr(np.dtypes, name) for name in np.dtypes.__all__]
    settings = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, pathlib.PurePosixPath, range, frozenset]
    values = [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal, uuid.UUID]
    version = torch.torch_version.TorchVersion
    return [np.ndarray, np.dtype, *numpy_makers, *numpy_1_names, *dtypes, *settings, *values, version]


def _load_torch(path: str, file: Location) -> Any:
    try:
        with _ALLOWING, torch.serialization.safe_globals(_plain_types()):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error))
        if not named:
            raise DataError(
                f"{file} is not a torch file that can be loaded safely.", "Save it with torch.save and its defaults."
            ) from error
        raise DataError(
            f"{file} holds a {named[1] or named[2]}, and loading that could run code.",
            "Save only tensors, arrays, numbers, strings, lists and dicts: of a module, its state_dict().",
        ) from error

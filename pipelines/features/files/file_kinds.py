"""Which files hold rows."""

import mimetypes
import re

from pipelines.base.errors import DataError
from pipelines.storage.location import Location
from pipelines.storage.shard import read_errors

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
TENSOR_SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".safetensors")
# Whole Parquet files, at times, but an earlier or unfinished form of rows that are elsewhere.
LEFTOVER = re.compile(
    r"(?i)(~|\.(bak|backup|old|orig|tmp|temp|part|partial|filepart|download|crdownload|incomplete|_copying_)\d*"
    r"|[.-]in-?progress(\..*)?)$"
)
SIDECAR = re.compile(r"(?i)\.(crc|md5|sha\d*(sum)?|json|txt|log|lock|meta|metadata|dvc|sig|asc|done|ok|success)$")


def is_tensor_file(file: Location) -> bool:
    return file.name.lower().endswith(TENSOR_SUFFIXES)


def names_rows(name: str) -> bool:
    return name.lower().endswith(PARQUET_SUFFIXES + TENSOR_SUFFIXES)


def is_hidden(file: Location) -> bool:
    """Dot files, and markers such as _SUCCESS. An id, and so the name of its file, may start with _ too."""
    return file.name[0] == "." or (file.name[0] == "_" and not names_rows(file.name))


def is_parquet(file: Location) -> bool:
    with read_errors(file), file.open() as content:
        return bool(content.read(4) == b"PAR1")


def holds_rows(file: Location, size: int) -> bool:
    """For a visible file whose name doesn't say so. Hive and Athena give none a suffix, and others add their own."""
    if not size or LEFTOVER.search(file.name) or SIDECAR.search(file.name):
        return False
    inner = [suffix for suffix in PARQUET_SUFFIXES + TENSOR_SUFFIXES if f"{suffix}." in file.name.lower()]
    if (inner or not mimetypes.guess_type(file.name)[0]) and is_parquet(file):
        return True
    if inner:
        raise DataError(
            f"{file} is named as a {inner[0]} file, but is compressed, split or of another kind.",
            f"Unpack it under a name that ends in {inner[0]}, or move it away.",
        )
    return False

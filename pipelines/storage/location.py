"""A path on any pyarrow filesystem, with writes that readers see whole or not at all."""

import errno
import fcntl
import json
import os
import re
import shutil
import struct
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from pipelines.base.errors import UsageError
from pipelines.base.process_state import cached_for_the_call
from pipelines.base.redaction import has_credentials

DAY = 86_400
URI = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]*)://(?P<path>.*?)(?P<query>\?\w[\w-]*=.*)?", re.DOTALL)
STAGED_NAME = re.compile(r"\.riskheads-[0-9a-f]{32}\.tmp")
GIVE_CREDENTIALS = "Give credentials in the environment or through an instance role."


@cached_for_the_call()  # it holds the credentials and the endpoint that it was made with
def _filesystem(scheme: str, bucket: str, query: str) -> fs.FileSystem:
    if not scheme:
        return fs.LocalFileSystem()
    try:
        return fs.FileSystem.from_uri(f"{scheme}://{bucket}{query}")[0]
    except pa.ArrowException as error:
        raise UsageError(f"Can't open {scheme}://{bucket}: {error}", "Use a path, s3:// or gs://.") from error


@dataclass(frozen=True, order=True, slots=True)
class Location:
    """`path` is absolute, or starts with the bucket. `query` holds filesystem options."""

    path: str
    scheme: str = ""
    query: str = ""

    @classmethod
    def of(cls, text: "str | os.PathLike[str]", base: Path = Path()) -> Self:
        text = os.fspath(text).removeprefix("file://")
        if not text.strip():
            raise UsageError("A path is empty.", "Check the variables in the command.")
        uri = URI.fullmatch(text)
        if not uri:
            return cls(str((base / Path(text).expanduser()).resolve()))
        scheme = uri["scheme"].lower().replace("s3a", "s3")
        query = uri["query"] or ""
        if re.match(r"[^/:]*:[^@]*@", unquote(uri["path"])):
            raise UsageError(f"A {scheme}:// URI has credentials in it, and paths are logged.", GIVE_CREDENTIALS)
        if has_credentials(query):
            raise UsageError(f"{text} has credentials or an unknown option, and paths are logged.", GIVE_CREDENTIALS)
        return cls(uri["path"].rstrip("/"), scheme, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> "Location":
        return Location(path, self.scheme, self.query)

    def contains(self, other: "Location") -> bool:
        return f"{other}/".startswith(f"{self}/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return self.at(_folder_of(self.path) or "/")

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def _bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def filesystem(self) -> fs.FileSystem:
        return _filesystem(self.scheme, self._bucket, self.query)

    def info(self) -> fs.FileInfo:
        try:
            return self.filesystem.get_file_info(self.path)
        except OSError as error:
            if "ACCESS_DENIED" not in str(error) or not self._may_look_inside():
                raise
        # A policy for `team/*` covers what is in that folder, and not the name `team` itself.
        return fs.FileInfo(self.path, fs.FileType.Directory if self._listed(recursive=False) else fs.FileType.NotFound)

    def _may_look_inside(self) -> bool:
        try:
            self.filesystem.get_file_info((self / "any").path)
        except OSError:
            return False
        return True

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """Files and folders."""
        if self.scheme not in ("gs", "gcs"):
            return self._listed(recursive)
        found = {info.path: info for info in self._listed(recursive=True)}
        for path in list(found):  # pyarrow lists a folder there only if an object marks it
            folder = _folder_of(path)
            while folder not in found and len(folder) > len(self.path):
                found[folder] = fs.FileInfo(folder, fs.FileType.Directory)
                folder = _folder_of(folder)
        return [found[path] for path in sorted(found) if recursive or _folder_of(path) == self.path]

    def _listed(self, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=lambda info: info.path)

    def files(self) -> dict[str, fs.FileInfo]:
        """The finished files directly inside, by name."""
        found = (info for info in self._listed(recursive=False) if info.is_file)
        return {info.base_name: info for info in found if not STAGED_NAME.fullmatch(info.base_name)}

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def mapped(self) -> pa.NativeFile:
        """Reads without a copy. Only for files that never change: one that shrinks ends its reader with SIGBUS."""
        return pa.memory_map(self.path) if self.is_local else self.open()

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value).encode())

    def write(self, content: bytes | pa.Buffer) -> None:
        if not self.is_local:
            self._upload(content)
            return
        with self.staged() as file:
            file.write_bytes(content)

    def _upload(self, content: bytes | pa.Buffer) -> None:
        def put() -> None:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

        # Closing a stream publishes whatever it holds, and can't be aborted. So there is a single
        # write, on a thread that Ctrl-C doesn't interrupt.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(put).result()

    @contextmanager
    def staged(self, scratch: "Location | None" = None) -> Iterator[Path]:
        """A local file to fill. It replaces this one in a single step, if the block succeeds.

        `scratch` keeps the unfinished file out of this one's folder.
        """
        beside = self.parent if self.is_local else Location(tempfile.gettempdir())
        folder = scratch if scratch and scratch.is_local else beside
        folder.make_folder()
        file = Path(folder.path, f".riskheads-{uuid.uuid4().hex}.tmp")
        try:
            with file.open("wb") as held:
                _claim(held)  # tells `delete_abandoned` that its writer lives
                yield file
                if self.is_local:
                    self._move_in(file)
                else:
                    with pa.memory_map(str(file)) as mapped:
                        self._upload(mapped.read_buffer())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(f"No space left to write {self}.") from error
            raise
        finally:
            file.unlink(missing_ok=True)

    def _move_in(self, file: Path) -> None:
        with file.open("rb") as written:
            os.fsync(written.fileno())
        self.parent.make_folder()
        try:
            file.replace(self.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with self.staged() as neighbour:
                shutil.copyfile(file, neighbour)

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, self.name)
            fs.copy_files(self.path, str(copy), source_filesystem=self.filesystem)
            yield copy

    def require_writable(self, remedy: str = "Choose another place.") -> None:
        """As far as that can be told without writing."""
        if not self.is_local:
            if not self.exists() and self._lacks_bucket():
                raise UsageError(f"The bucket of {self} does not exist.", "Check its name and the endpoint.")
            return
        nearest = next(path for path in (Path(self.path), *Path(self.path).parents) if path.exists())
        if not os.access(nearest, os.W_OK) or (nearest.is_file() and str(nearest) != self.path):
            raise UsageError(f"Can't write {self}: {nearest} is not a writable folder.", remedy)

    def _lacks_bucket(self) -> bool:
        try:
            return not self.at(self._bucket).exists()
        except OSError:  # rights on some of its objects need not include asking about the bucket
            return False

    def make_folder(self) -> None:
        if self.is_local:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_abandoned(self) -> None:
        """The unfinished files in this folder whose writers have died."""
        for info in self.entries() if self.is_local else ():
            if STAGED_NAME.fullmatch(info.base_name):
                with suppress(OSError), Path(info.path).open("r+b") as file:
                    if _claim(file):
                        Path(info.path).unlink()

    def delete_folder(self) -> None:
        with suppress(FileNotFoundError):
            if self.exists():  # on GCS, a missing folder is a bare OSError
                self.filesystem.delete_dir(self.path)


def _claim(file: BinaryIO) -> bool:
    """Until it is closed. The lock is on a byte far past its end, since on SMB a lock also bars writing."""
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", fcntl.F_WRLCK, os.SEEK_SET, 1 << 62, 1, 0))
        return True
    return False


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def is_remote_failure(error: BaseException) -> bool:
    """pyarrow raises a bare OSError both for a damaged file and for a store that fails to answer."""
    return "AWS Error" in str(error) or "google::cloud" in str(error)


def modified_at(info: fs.FileInfo) -> float:
    """In seconds, by the storage's clock."""
    return float(info.mtime_ns / 1e9)


def age(info: fs.FileInfo, now: float) -> float:
    return now - modified_at(info)

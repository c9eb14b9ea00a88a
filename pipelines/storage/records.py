"""Files whose damage shows: records that are kept twice, and bytes that can be made again."""

from typing import Any

import pyarrow as pa

from heads.checksums import DamagedError, UnknownFormatError, checksum, decode_record, encode_record
from pipelines.storage.location import Location, modified_at

COPY = ".copy"
CHECKSUM_BYTES = 32


def with_checksum(content: bytes | pa.Buffer) -> bytes:
    return b"".join([content, checksum(content).encode()])


def verified(content: bytes) -> memoryview:
    """What `with_checksum` was given."""
    body = memoryview(content)[:-CHECKSUM_BYTES]
    if checksum(body).encode() != content[-CHECKSUM_BYTES:]:
        raise DamagedError("it fails its checksum")
    return body


def read_derived(file: Location, version: int) -> dict[str, Any] | None:
    """A record that we can do without: None if it is missing or damaged."""
    try:
        return decode_record(file.read(), version)
    except (FileNotFoundError, DamagedError, UnknownFormatError):
        return None


class RecordFolder:
    """Records that nothing could rebuild. Each has a copy, so losing or damaging one file costs nothing."""

    def __init__(self, folder: Location, version: int) -> None:
        self.folder = folder
        self._version = version

    def modified(self) -> dict[str, float]:
        """When each record was written, by the storage's clock, in order of name."""
        return {name.removesuffix(COPY): modified_at(info) for name, info in self.folder.files().items()}

    def write(self, name: str, record: dict[str, Any]) -> None:
        content = encode_record(record, self._version)
        for file in (name, name + COPY):
            (self.folder / file).write(content)

    def read(self, name: str) -> dict[str, Any] | None:
        """None if the record has been deleted."""
        failure = None
        for file in (name, name + COPY):
            try:
                return decode_record((self.folder / file).read(), self._version)
            except FileNotFoundError:
                continue
            except (DamagedError, UnknownFormatError) as error:
                failure = failure or error
        if failure:
            raise failure
        return None

    def delete(self, name: str) -> None:
        for file in (name + COPY, name):
            (self.folder / file).delete()

"""Checksums for what we store and later trust."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

CHECKSUM, VERSION = "checksum", "format_version"


class DamagedError(ValueError):
    """The bytes are not those that were written."""


class UnknownFormatError(ValueError):
    """It was stored by a later release."""


def checksum(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def _checksum_of(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())


def encode_record(record: Mapping[str, Any], version: int, indent: int | None = None) -> bytes:
    """JSON that carries its format version and its own checksum."""
    stamped = {VERSION: version, **record}
    return json.dumps(stamped | {CHECKSUM: _checksum_of(stamped)}, indent=indent).encode()


def decode_record(content: bytes, known_version: int) -> dict[str, Any]:
    """What `encode_record` was given, with its version. Records of version 1 may have no checksum."""
    try:
        record = json.loads(content)
    except ValueError as error:
        raise DamagedError("it is cut short or garbled") from error
    if not isinstance(record, dict) or not isinstance(version := record.get(VERSION), int):
        raise DamagedError("it has no format version")
    if version > known_version:
        raise UnknownFormatError(f"it has format version {version}; this release reads up to {known_version}")
    predates_checksums = version == 1 and CHECKSUM not in record
    if not predates_checksums and record.pop(CHECKSUM, None) != _checksum_of(record):
        raise DamagedError("it fails its checksum")
    return record

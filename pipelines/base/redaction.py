"""Keeping credentials out of whatever is printed or stored."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"
# A secret may go under any name in a query, so it is the options of pyarrow and of databases that are listed.
HARMLESS_OPTIONS = frozenset(
    {
        "allow_bucket_creation",
        "allow_bucket_deletion",
        "allow_delayed_open",
        "charset",
        "connect_timeout",
        "endpoint_override",
        "location",
        "project_id",
        "region",
        "retry_limit_seconds",
        "scheme",
        "smart_defaults",
        "sslmode",
        "sslrootcert",
        "timeout",
        "tls_ca_dir_path",
        "tls_ca_file_path",
        "tls_verify_certificates",
    }
)
OUR_VARIABLES = ("MLFLOW_", "RAY_", "AWS_", "DATABRICKS_", "RISKHEADS_")
SECRET_VARIABLES = ("_PASSWORD", "_TOKEN", "_SECRET", "_SECRET_ACCESS_KEY")
SHORTEST_SECRET = 6  # a shorter one would be found inside ordinary words

_URL = re.compile(r"(?:://|%3A%2F%2F)\S*", re.IGNORECASE)
# After a colon, up to the last @: a password may hold any character, and a user's name an @.
_USER = re.compile(r"(?:(?<=://)|(?<=%3A%2F%2F))(?:[^/\s:]*:\S*|[^/\s]*)(?:@|%40)", re.IGNORECASE)
_USER_WITHOUT_SCHEME = re.compile(r"""(?<![^\s'"(=])[^\s'"(=/:]+:[^\s/]+@""")
_QUERY = re.compile(r"(?:[?#]|%3F)\S*", re.IGNORECASE)
_OPTION = re.compile(r"(?:[?#&]|%3F|%26)(?P<name>[\w.~%\[\]-]+?)(?:=|%3D)(?P<value>[^&\s]*)", re.IGNORECASE)
_NAMELESS_QUERY = re.compile(r"(https?://[^\s?]*\?)[\w.~%+/-]+(?![^\s'\")])")
_PUNCTUATION = ".,:;'\")"


def redact(text: str) -> str:
    """For messages and logs: hide whatever looks like a credential, and those that this process was given."""
    for secret in sorted(_given_secrets(), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _hide_by_shape(text)


def redact_urls(value: Any) -> Any:
    """For results and records, whose other text must stay exact: hide credentials in whole URLs, at any depth."""
    if isinstance(value, dict):
        return {key: redact_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_urls(item) for item in value]
    if isinstance(value, str):
        return _URL.sub(lambda url: _hide_options(url[0]), _hide_users(value))
    return value


def redact_file(file: Path) -> None:
    text = file.read_text(errors="surrogateescape")
    if (redacted := redact(text)) != text:
        file.write_text(redacted, errors="surrogateescape")


def has_credentials(text: str) -> bool:
    return _hide_by_shape(text) != text


def _hide_by_shape(text: str) -> str:
    """Libraries print pieces of a URL too, such as its path and query alone."""
    return _hide_options(_USER_WITHOUT_SCHEME.sub(f"{HIDDEN}@", _hide_users(text)))


def _hide_users(text: str) -> str:
    return _NAMELESS_QUERY.sub(rf"\1{HIDDEN}", _USER.sub(f"{HIDDEN}@", text))


def _hide_options(text: str) -> str:
    return _QUERY.sub(lambda query: _OPTION.sub(_hide_option, query[0]), text)


def _hide_option(option: re.Match[str]) -> str:
    if not (secret := _secret_of(option)):
        return option[0]
    return option[0].removesuffix(option["value"]) + HIDDEN + option["value"].removeprefix(secret)


def _secret_of(option: re.Match[str]) -> str:
    value = option["value"].rstrip(_PUNCTUATION)
    harmless = option["name"] in HARMLESS_OPTIONS and not re.search("[@?#=]", unquote(value))
    return "" if harmless else value


def _given_secrets() -> set[str]:
    """In each spelling that a library may print."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(OUR_VARIABLES)}
    secrets = [value.strip() for name, value in settings.items() if name.endswith(SECRET_VARIABLES)]
    for text in (*settings.values(), *sys.argv[1:]):
        secrets += _secrets_in_url(text)
    spellings = {spelling for secret in secrets for spelling in (secret, unquote(secret), _quoted(secret))}
    return {spelling for spelling in spellings if len(spelling) >= SHORTEST_SECRET}


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="surrogateescape")


def _secrets_in_url(url: str) -> Iterator[str]:
    _, _, rest = url.partition("://")
    if login := re.match("[^/:]*:(?P<password>.*)@", rest):
        yield login["password"]
        yield from re.split("[/?#@:]", login["password"])  # a parser takes these pieces for a host or a path
    for query in _QUERY.findall(rest):
        yield from map(_secret_of, _OPTION.finditer(query))

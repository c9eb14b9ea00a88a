"""Globs, matched by fsspec over our own listings, so that credentials and policies work as for any other path."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from fsspec import AbstractFileSystem
from pyarrow import fs

from pipelines.features.cache.erased import RECORDS
from pipelines.storage.location import Location

HIDDEN = (".", "_")
# fsspec's wildcards match hidden folders, and its [!x] matches a slash. So a step that names hidden folders,
# or has a [!x], starts a glob of its own, inside each folder that the steps before it matched.
NEW_GLOB = re.compile(r"/(?=[._]|[^/]*\[!)")
TOP = "top"  # what fsspec calls the folder, whose own name may look like a pattern


def glob(folder: Location, pattern: str) -> list[fs.FileInfo]:
    """The files and folders that match `pattern`, whose first step has a wildcard.

    Only a step that starts with . or _ matches a hidden folder. An error of the storage is raised.
    """
    matches = [fs.FileInfo(folder.path, fs.FileType.Directory)]
    for piece in NEW_GLOB.split(_for_fsspec(pattern)):
        parents = [folder.at(match.path) for match in matches if not match.is_file]
        matches = []
        for parent in parents:
            matches += _FolderView(parent, piece).matches()
    return matches


def _for_fsspec(pattern: str) -> str:
    """It refuses ** within a step, and takes a last ** to include the folder itself."""
    steps = [step if step == "**" else re.sub(r"\*+", "*", step) for step in pattern.split("/")]
    if steps[-1] == "**":
        steps.append("*")
    return "/".join(steps)


class _FolderView(AbstractFileSystem):  # type: ignore[misc]
    """A folder, without the subfolders that `pattern` has no reason to list."""

    cachable = False

    def __init__(self, folder: Location, pattern: str) -> None:
        super().__init__()
        self._folder = folder
        self._pattern = pattern
        self._steps = pattern.split("/")

    def matches(self) -> list[fs.FileInfo]:
        pattern = self._pattern
        if pattern.startswith(HIDDEN):  # as a wildcard: fsspec hides errors when it looks up a plain name
            pattern = f"[{pattern[0]}]{pattern[1:]}"
        found = self.glob(f"{TOP}/{pattern}", detail=True)
        return [entry["info"] for entry in found.values()]

    def walk(self, *args: Any, **options: Any) -> Iterator[Any]:
        """By default a folder that fails to list counts as empty. An `on_error` given to `glob` covers only the top."""
        yield from super().walk(*args, **options | {"on_error": "raise"})

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """fsspec asks only about the folder that it starts from."""
        return _entry(path, fs.FileInfo(self._folder.path, fs.FileType.Directory))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        folder = self._folder if path == TOP else self._folder / path.removeprefix(f"{TOP}/")
        step = self._step_at(path.count("/"))
        wanted = [info for info in folder.entries() if info.is_file or _may_enter(info.base_name, step)]
        return [_entry(f"{path}/{info.base_name}", info) for info in wanted]

    def _step_at(self, depth: int) -> str:
        return "**" if "**" in self._steps[:depth] else self._steps[depth]


def _may_enter(name: str, step: str) -> bool:
    if name.startswith(HIDDEN) and name != RECORDS and not step.startswith(HIDDEN):
        return False
    return fnmatchcase(name, step)


def _entry(name: str, info: fs.FileInfo) -> dict[str, Any]:
    return {"name": name, "type": "file" if info.is_file else "directory", "info": info}

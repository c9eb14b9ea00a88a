"""Rows out of the workspace. What can be made again is deleted, and what is kept for good is rewritten."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import polars as pl
from markupsafe import escape

from heads.checksums import DamagedError
from pipelines.base.errors import DataError
from pipelines.base.progress import warn
from pipelines.features.cache.catalog import DATA_FILE
from pipelines.forgetting.from_cache import holds
from pipelines.forgetting.from_scores import remove_rows
from pipelines.forgetting.selection import Selection
from pipelines.scoring import score_file
from pipelines.scoring.manifests import SCORES_NAME, Manifests
from pipelines.scoring.nights import NightFolder, as_date
from pipelines.scoring.score_file import INPUT, section
from pipelines.storage.location import Location
from pipelines.storage.locks import is_held
from pipelines.storage.threads import in_threads
from pipelines.storage.workspace import Workspace

SHORTEST_SOUGHT = 5  # a log is full of shorter numbers


def _files(folder: Location, suffix: str = "") -> list[Location]:
    return [
        folder.at(info.path)
        for info in folder.entries(recursive=True)
        if info.is_file and info.base_name.endswith(suffix)
    ]


def _folders(folder: Location) -> list[Location]:
    return [folder.at(info.path) for info in folder.entries() if not info.is_file]


def purge(workspace: Workspace, selection: Selection, arrivals: set[str], also_of: Collection[NightFolder]) -> int:
    """Returns how many files changed. Nights are of this cache if they had its `arrivals`, or are `also_of` it."""
    changed = [*_saved_scores(workspace, selection), *_trainings(workspace, selection)]
    changed += _tables(workspace.rejects, selection.for_other_data())
    for night in NightFolder.every(workspace):
        is_of_this_cache = night in also_of or not arrivals.isdisjoint(night.origins())
        changed += _tables(
            night.root, selection.on(as_date(night.date)) if is_of_this_cache else selection.for_other_data()
        )
    workspace.scratch.delete_abandoned()
    return len(changed)


def _saved_scores(workspace: Workspace, selection: Selection) -> Iterator[Location]:
    def has_rows(file: Location) -> bool:
        try:
            shards = score_file.read(file).values()
        except DamagedError:
            return True
        tables = (table for shard in shards for table in (section(INPUT, shard.scored), shard.rejected))
        return any(selection.matches(table).any() for table in tables)

    for manifests in map(Manifests, _folders(workspace.every_saved_score)):
        manifests.drop_version_1()
        manifests.scores_folder.delete_abandoned()
        files = [
            manifests.scores_folder / name for name in manifests.scores_folder.files() if SCORES_NAME.fullmatch(name)
        ]
        for file, must_go in zip(files, in_threads(has_rows, files, ahead=4), strict=True):
            if must_go:
                file.delete()
                yield file


def _trainings(workspace: Workspace, selection: Selection) -> Iterator[Location]:
    """One that was given plain files has a cache of them, until it registers."""
    for run in _folders(workspace.trainings):
        if any(DATA_FILE.fullmatch(file.name) and holds(file, selection) for file in _files(run, ".parquet")):
            if is_held(workspace.training_lock(run.name)):
                warn(f"a training that is running has these rows in {run}; it deletes that when it ends")
                continue
            run.delete_folder()
            yield run


def _tables(folder: Location, selection: Selection) -> Iterator[Location]:
    folder.delete_abandoned()
    for file in _files(folder, ".parquet"):
        try:
            if remove_rows(file, selection):
                yield file
        except DataError as error:
            warn(f"{error.problem}; delete it if it may hold these rows")


def purge_mentions(workspace: Workspace, ids: list[str], videos: list[str], own_log: Location) -> int:
    """Delete the logs and summaries whose errors may quote one of the `ids`, and the reports that chart such videos."""
    quoted = [spelling for one in ids if len(one) >= SHORTEST_SOUGHT for spelling in (one, str(escape(one)))]
    texts = [
        *_files(workspace.logs, ".log"),
        *_files(workspace.nights, ".html"),
        *_files(workspace.mlflow, "summary.html"),
    ]
    reports = [*_files(workspace.reports, ".html"), *_files(workspace.mlflow, "report.html")]
    captions = [f"video {escape(one)} at " for one in videos]
    sought = dict.fromkeys(texts, quoted) | dict.fromkeys(reports, captions)
    sought.pop(own_log, None)
    deleted = 0
    for file, words in sought.items():
        with suppress(FileNotFoundError):
            if words and pl.Series([file.read().decode(errors="replace")]).str.contains_any(words).item():
                file.delete()
                deleted += 1
    return deleted

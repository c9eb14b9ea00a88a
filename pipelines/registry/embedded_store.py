"""The upkeep of the SQLite store in a workspace: creating it, migrating it, and following it when it moves."""

import re
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import mlflow
from filelock import FileLock

from pipelines.base.errors import DataError
from pipelines.base.process_state import environment

# MLflow keeps a store for as long as the process lives. A connection that stayed open would outlast its workspace.
NO_POOL = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}
_opened_in_this_process: set[Path] = set()


class EmbeddedStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self._database = folder, folder / "mlflow.db"
        self._ready = folder / "ready"  # has the version of MLflow that last opened the store
        self.uri = "sqlite:///" + str(self._database).replace("%", "%25").replace("?", "%3F")
        self.artifacts = (folder / "artifacts").as_uri()

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around the first use of a client, which creates the tables if there are none."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"), environment(NO_POOL):  # creating and migrating both race
            try:
                is_current = self._bring_up_to_date()
                _opened_in_this_process.add(self._database)
                yield
            except Exception:
                _require_sound(self._database)
                raise
            if not is_current:
                staged = self._ready.with_suffix(".new")
                staged.write_text(mlflow.__version__)
                staged.replace(self._ready)

    def _bring_up_to_date(self) -> bool:
        """Returns whether it was already."""
        if not self._ready.exists():
            # A first migration that was killed leaves tables that MLflow can neither use nor finish.
            if not (self._folder / "artifacts").exists():
                self._database.unlink(missing_ok=True)
            if self._database in _opened_in_this_process:  # and deleted since: MLflow thinks that it has its tables
                self._migrate()
            return False
        # If this file is damaged, migrating again does no harm.
        opened_by = re.sub(r"[^\w.]", "", self._ready.read_text("ascii", "ignore"))
        if opened_by == mlflow.__version__:
            return True
        shutil.copyfile(self._database, self._folder / f"mlflow-{opened_by}.db.backup")
        self._migrate()
        return False

    def _migrate(self) -> None:
        subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", self.uri], check=True, capture_output=True)

    def follow_move(self, artifacts_before: str) -> None:
        """MLflow stores absolute paths and has no call to change them, so the database is restored from an edited dump.

        That takes no knowledge of its tables, and SQLite puts the result in place in one transaction.
        """
        with (
            closing(sqlite3.connect(self._database)) as stored,
            closing(sqlite3.connect("", isolation_level=None)) as edited,
        ):
            for statement in stored.iterdump():
                edited.execute(statement.replace(artifacts_before, self.artifacts))
            edited.backup(stored)


def _require_sound(database: Path) -> None:
    try:
        with closing(sqlite3.connect(database)) as connection:
            [verdict] = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError:  # locked or out of reach, which is no damage
        return
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise DataError(
            f"MLflow's database {database} is damaged: {verdict}",
            "Restore it from a backup. Or use a new workspace, and `register` the weights from this one.",
        )

"""A version's files in MLflow's artifact store: putting them there, and fetching them verified."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import mlflow.artifacts
from mlflow.exceptions import MlflowException

from pipelines.base.errors import DataError
from pipelines.keys.seen import SeenRows
from pipelines.registry.bundle import REPLACE_IT, SEEN_FILE, Bundle, checksums_in, load_seen, save_seen
from pipelines.registry.mlflow_store import Store, unless
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.pyfunc_export import BUNDLE_PATH, export
from pipelines.registry.tracking import Run

MODEL_FOLDER, SEEN_FOLDER = "model", "seen"
CHECKSUMS_TAG = "riskheads.checksums"
SEEN_TAG = "riskheads.seen"  # format version 1 has no such tag, and keeps its seen rows in the bundle


@dataclass(frozen=True)
class Uploaded:
    """What to give the version."""

    source: str
    tags: dict[str, str]


def upload(store: Store, run: Run, bundle: Bundle, seen: SeenRows) -> Uploaded:
    with tempfile.TemporaryDirectory() as scratch:
        model, seen_folder = export(bundle, Path(scratch)), Path(scratch, SEEN_FOLDER)
        seen_folder.mkdir()
        save_seen(seen, seen_folder)
        checksums = checksums_in(model / BUNDLE_PATH) | checksums_in(seen_folder)
        run.log_folder(SEEN_FOLDER, seen_folder)
        source = run.log_folder(MODEL_FOLDER, model)
    if store.registry_is_apart:  # a server takes a location that another proxies only as a reference to the run
        source = f"runs:/{run.id}/{MODEL_FOLDER}"
    return Uploaded(source, {CHECKSUMS_TAG: json.dumps(checksums), SEEN_TAG: SEEN_FOLDER})


class ModelFiles:
    def __init__(self, store: Store, name: str, number: int) -> None:
        self._client, self._tracking_uri = store.client, store.uri
        self._version, self._id = ModelRef(name, number), (name, str(number))
        self._tags = self._client.get_model_version(*self._id).tags
        self._source = self._client.get_model_version_download_uri(*self._id)
        try:
            self._checksums = json.loads(self._tags.get(CHECKSUMS_TAG, "{}"))
        except ValueError as error:
            raise DataError(f"The tag {CHECKSUMS_TAG} of {self._version} is damaged.", REPLACE_IT) from error

    def bundle(self) -> Bundle:
        with self._downloaded(f"{self._source}/{BUNDLE_PATH}") as folder:
            bundle = Bundle.load(folder, self._version, self._checksums)
            if not self._checksums:  # stored without any: from now on, at least, damage shows
                with suppress(MlflowException):
                    self._client.set_model_version_tag(*self._id, CHECKSUMS_TAG, json.dumps(checksums_in(folder)))
        return bundle

    def seen_rows(self) -> SeenRows:
        is_apart = SEEN_TAG in self._tags
        uri = f"{self._source.rpartition('/')[0]}/{SEEN_FOLDER}" if is_apart else f"{self._source}/{BUNDLE_PATH}"
        with self._downloaded(f"{uri}/{SEEN_FILE}") as folder:
            return load_seen(folder, self._version, self._checksums, as_spelt=not is_apart)

    @contextmanager
    def _downloaded(self, uri: str) -> Iterator[Path]:
        """The folder that holds the file, or the files, at `uri`."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder, tracking_uri=self._tracking_uri))
            except (MlflowException, OSError) as error:
                if _is_stored(uri, self._tracking_uri):
                    raise
                raise DataError(
                    f"The files of {self._version} are gone from {uri}, as after `mlflow gc` of its run.", REPLACE_IT
                ) from error
            yield found if found.is_dir() else found.parent


def _is_stored(uri: str, tracking_uri: str) -> bool:
    parent, _, name = uri.rpartition("/")
    with unless("RESOURCE_DOES_NOT_EXIST"):
        files = mlflow.artifacts.list_artifacts(parent, tracking_uri=tracking_uri)
        return any(Path(file.path).name == name for file in files)
    return False

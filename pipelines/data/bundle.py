"""A registered model's data files: the head, the rows that it saw, and what its data looked like."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
import xxhash

from heads.model import CARD_FILE, WEIGHTS_FILE, Model, UnknownFormatError
from heads.rows import Array
from pipelines.base.errors import DataError

SEEN_FILE, REFERENCE_FILE, HISTORY_FILE = "seen.parquet", "reference.json", "history.json"


@dataclass(frozen=True)
class Bundle:
    model: Model
    seen: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # marks, as `keys.identities` makes them
    reference: dict[str, dict[str, object]] = field(default_factory=dict)  # for drift
    history: list[dict[str, float]] = field(default_factory=list)
    digest: str = ""  # of what decides its scores; known once it has been stored

    def save(self, folder: Path) -> None:
        self.model.save(folder)
        pq.write_table(
            pa.table({"mark": self.seen}), folder / SEEN_FILE, use_dictionary=False, write_page_checksum=True
        )
        (folder / REFERENCE_FILE).write_text(json.dumps(self.reference))
        (folder / HISTORY_FILE).write_text(json.dumps(self.history))

    @classmethod
    def load(cls, folder: Path, name: object) -> Self:
        try:
            model = Model.load(folder)
            seen = pq.ParquetFile(folder / SEEN_FILE, page_checksum_verification=True).read()["mark"].to_numpy()
            reference, history = (json.loads((folder / file).read_bytes()) for file in (REFERENCE_FILE, HISTORY_FILE))
        except UnknownFormatError as error:
            raise DataError(f"Can't open {name}: {error}.", "Upgrade riskheads.") from error
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DataError(
                f"The files of {name} are damaged: {error}", "Restore them, or use another version."
            ) from error
        content = xxhash.xxh3_128((folder / CARD_FILE).read_bytes())
        content.update((folder / WEIGHTS_FILE).read_bytes())
        return cls(model, seen, reference, history, content.hexdigest())

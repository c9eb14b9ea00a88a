"""What `forget` gives."""

from pipelines.base.display import Block, Facts
from pipelines.base.result import Result


class ForgetResult(Result):
    cache: str
    sources_retired: int
    rows_retired: int
    ids_not_found: int | None  # in the cache. They are barred all the same
    workspace_files_changed: int
    published_rows_removed: int | None  # none without --scores
    models: list[str]  # the versions that were trained or validated on the rows
    models_without_record: list[str]  # those that may have been

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Facts(self.to_dict() | {"models_without_record": self.models_without_record or None})]
        if self.published_rows_removed is None:
            blocks.append("Published scores still have these rows. To take them out, run this again with --scores.")
        if self.models:
            blocks.append(
                "Those models keep what they learnt, and hashes of the keys. Retrain, and delete them in MLflow."
            )
        return blocks

"""What `import` gives."""

from pipelines.base.display import Block, Facts
from pipelines.base.result import Result


class ImportResult(Result):
    cache: str
    sources_imported: int
    sources_unchanged: int
    files_passed_over: list[str] | None
    rows_in: int
    rows_imported: int
    rows_unchanged: int
    rows_retired: int
    rows_replaced: int
    rows_repeated: int
    rows_forgotten: int  # left out, since `forget` has barred them
    rows_rejected: int
    rejected: str | None

    def blocks(self) -> list[Block]:
        return [Facts(self.to_dict() | {"rejected": self.rejected if self.rows_rejected else None})]

"""What `promote`, `rollback` and `models` give."""

from pipelines.base.display import Block, Table
from pipelines.base.result import ModelResult, Result
from pipelines.base.text import figure
from pipelines.registry.records import Evidence, Move, VersionSummary


class PromoteResult(ModelResult):
    previous_version: int | None
    promoted: bool
    evidence: Evidence | None = None  # none, if it was the champion already
    verdict: str = ""  # none in a refusal, whose error says why

    def blocks(self) -> list[Block]:
        return [self.verdict] if self.verdict else super().blocks()


class RollbackResult(ModelResult):
    previous_version: int
    verdict: str

    def blocks(self) -> list[Block]:
        return [self.verdict]


class ListedVersion(VersionSummary):
    version: int
    aliases: list[str]
    run_id: str | None


class ListedModel(Result):
    name: str
    aliases: dict[str, int]
    versions: list[ListedVersion]
    promotions: list[Move]
    automatic_promotion: bool

    def blocks(self) -> list[Block]:
        headers = ["version", "aliases", "head", "backbone", "val loss", "auroc", "average precision"]
        rows = []
        for one in self.versions:
            figures = [one.val_loss, one.metrics.get("auroc"), one.metrics.get("average_precision")]
            rows.append([f"{self.name}/{one.version}", one.aliases, one.head, one.backbone, *figures])
        blocks: list[Block] = [Table(headers, rows), *map(_in_words, self.promotions)]
        if not self.automatic_promotion:
            blocks.append("Nightly promotion is off until a version is promoted by hand.")
        return [*blocks, ""]


class ModelsResult(Result):
    models: list[ListedModel]

    def blocks(self) -> list[Block]:
        if not self.models:
            return ["No models in this workspace yet. Make one with `riskheads train` or `riskheads register`."]
        return [block for model in self.models for block in model.blocks()]


def _in_words(move: Move) -> str:
    evidence = move.evidence
    why = "forced" if evidence.forced else ""
    if evidence.metric:
        figures = f"{figure(evidence.challenger)} against {figure(evidence.incumbent)}"
        why = f"{evidence.metric} {figures}, {evidence.confidence:.0%} confident"
    return f"{move.time}  {move.kind} {figure(move.from_)} -> {move.to}  {why}".rstrip()

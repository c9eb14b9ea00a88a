"""What `promote`, `rollback` and `models` give."""

from typing import Literal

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


class ShadowResult(ModelResult):
    """How a version stands that has scored in the shadow."""

    nights: int
    last_night: str
    status: Literal["better", "worse", "not proven"]
    shortfall: str | None  # why it can't be promoted
    evidence: Evidence

    def in_words(self) -> str:
        evidence, start = self.evidence, f"In the shadow, {self.model} is"
        if evidence.challenger is None or evidence.incumbent is None:
            return f"{start} waiting for labels."
        figures = f"{evidence.metric} {evidence.challenger:.4f} against {evidence.incumbent:.4f} for {evidence.against}"
        return f"{start} {self.status}: {figures}, on {evidence.rows:,} rows."


class WithdrawnNight(Result):
    date: str
    scores: str
    command: str  # that replaces it


class RollbackResult(ModelResult):
    previous_version: int
    verdict: str
    withdrawn_version: int | None
    nights: list[WithdrawnNight]  # those that still have its scores

    def blocks(self) -> list[Block]:
        withdrawn = f"{self.model_name}/{self.withdrawn_version}"
        if not self.nights:
            return [
                self.verdict,
                *([f"No published night has scores of {withdrawn}."] if self.withdrawn_version else []),
            ]
        still = f"These nights still have scores of {withdrawn}:"
        places = [f"  {night.date}  {night.scores}" for night in self.nights]
        commands = [f"  {command}" for command in dict.fromkeys(night.command for night in self.nights)]
        return [self.verdict, still, *places, "To replace them, and keep the old ones in the workspace:", *commands]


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
        blocks: list[Block] = [Table(headers, rows), *map(move_in_words, self.promotions)]
        if not self.automatic_promotion:
            blocks.append("Nightly promotion is off until a version is promoted by hand.")
        return [*blocks, ""]


class ModelsResult(Result):
    models: list[ListedModel]

    def blocks(self) -> list[Block]:
        if not self.models:
            return ["No models in this workspace yet. Make one with `riskheads train` or `riskheads register`."]
        return [block for model in self.models for block in model.blocks()]


def move_in_words(move: Move) -> str:
    evidence = move.evidence
    why = "forced" if evidence.forced else ""
    if evidence.metric:
        figures = f"{figure(evidence.challenger)} against {figure(evidence.incumbent)}"
        why = f"{evidence.metric} {figures}, {evidence.confidence:.0%} confident"
        why += ", from the shadow" if evidence.shadow_nights else ""
    return f"{move.time}  {move.kind} {figure(move.from_)} -> {move.to}  {why}".rstrip()

"""A night's challengers: the gate after retraining, and their nights in the champion's shadow."""

from dataclasses import dataclass

from pipelines.base.errors import PromotionRefused
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.evaluation.published import Published
from pipelines.nightly.results import RetrainResult
from pipelines.promotion import driver as promoting
from pipelines.promotion import sequential, shadow
from pipelines.promotion.history import is_suspended, withdrawn_twin
from pipelines.promotion.results import ShadowResult
from pipelines.registry.model_ref import CHALLENGER, ModelRef
from pipelines.registry.records import Version
from pipelines.scoring import output
from pipelines.session import Session
from pipelines.storage.location import Location


@dataclass(frozen=True)
class Judge:
    session: Session
    name: str
    out: Location | None  # where the champion publishes tonight, unless that may be replaced
    confidence: float

    def at_the_gate(self, challenger: Version, on: EvaluateRequest, shadowed: list[int] | None) -> RetrainResult:
        """`shadowed` has the versions that have had a night in the shadow, if such nights count."""
        has_champion = self.session.registry.champion(self.name) not in (None, challenger)
        if shadowed is None or not has_champion:
            return self._try(challenger, on, self.confidence)
        if challenger.number in shadowed:  # a second look would be a second chance to win by luck
            verdict = f"{challenger} is gathering evidence in the shadow."
            return RetrainResult(model_version=challenger.number, promoted=False, verdict=verdict)
        return self._try(challenger, on, sequential.halved(self.confidence))

    def standings(self, nights: Published) -> list[ShadowResult]:
        champion = self.session.registry.champion(self.name)
        return shadow.standings(nights, champion, self.confidence) if champion else []

    def from_the_shadow(self, nights: Published, standings: list[ShadowResult]) -> RetrainResult | None:
        """Promote the newest that has proved better and may be promoted. None if none has proved so."""
        results = []
        for number in [one.model_version for one in reversed(standings) if one.status == "better"]:
            result = self._try(self.session.registry.resolve(ModelRef(self.name, number)), nights, self.confidence)
            if result.promoted:
                return result
            results.append(result)
        return results[0] if results else None

    def tonights_shadows(self, beside: Version, last_night: list[int], standings: list[ShadowResult]) -> list[Version]:
        """The challenger, and the oldest of `last_night`'s whose trial is still open.

        Retraining may make a challenger every night, and labels come late. So none would get a second night.
        """
        registry = self.session.registry
        ended = {one.model_version for one in standings if one.status == "worse" or one.nights >= shadow.TRIAL_NIGHTS}
        on_trial = [number for number in last_night if number > beside.number and number not in ended][:1]
        numbers = {*on_trial, registry.aliases(self.name).get(CHALLENGER)} - {beside.number}
        present = {version.number: version for version in registry.versions(self.name)}
        return [version for number, version in present.items() if number in numbers]

    def _try(self, challenger: Version, on: EvaluateRequest | Published, confidence: float) -> RetrainResult:
        refused = RetrainResult(model_version=challenger.number, promoted=False, verdict="")
        if reason := self._reason_not_to_judge(challenger):
            return refused.updated(verdict=reason)
        try:
            result = promoting.promote(self.session, challenger, on, confidence)
        except PromotionRefused as refusal:
            return refused.updated(verdict=f"{refusal.problem} {refusal.remedy}".strip())
        return refused.updated(promoted=result.promoted, verdict=result.verdict)

    def _reason_not_to_judge(self, challenger: Version) -> str | None:
        if is_suspended(self.session.registry.moves(challenger.name)):
            return f"{challenger} was trained but not judged: promotion is off since a rollback."
        if withdrawn := withdrawn_twin(self.session.registry, challenger):
            return f"{withdrawn} was withdrawn by a rollback, so only `promote` by hand brings its weights back."
        # A new champion could not publish this night, and every retry would fail on that.
        earlier = output.published_by(self.out) if self.out else None
        if earlier and not earlier.is_by(challenger):
            return f"{challenger} is not judged until the next night or --replace: tonight is published already."
        return None

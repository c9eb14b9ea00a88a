"""How often a challenger is promoted from the shadow, with a look every night: `python -m benchmarks.shadow`.

Two models see each customer's true risk through noise of their own. With equal noise, neither is better.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from heads.metrics.bootstrap import MIN_GROUPS, Resamples
from pipelines.base.settings import CONFIDENCE
from pipelines.promotion import sequential
from pipelines.promotion.shadow import TRIAL_NIGHTS

NOISE = 0.5


@dataclass(frozen=True)
class World:
    rows: int = 1000  # a night
    base_logit: float = -3.0
    same_customers: bool = False  # then a customer keeps their risk, both models' errors, and often their label
    challengers_noise: float = NOISE


@dataclass(frozen=True)
class Night:
    customers: np.ndarray
    labels: np.ndarray
    gains: np.ndarray  # in log loss


def nights_of(world: World, rng: np.random.Generator) -> Iterator[Night]:
    for night in range(TRIAL_NIGHTS + 1):
        if night < 2 or not world.same_customers:  # the first is the gate's, and has other customers
            logit, errors, luck = (
                rng.normal(world.base_logit, 1.2, world.rows),
                rng.normal(size=(2, world.rows)),
                rng.random(world.rows),
            )
            customers = night * world.rows + np.arange(world.rows)
        luck = np.where(rng.random(world.rows) < 0.3, rng.random(world.rows), luck)
        labels = luck < expit(logit)
        noisy = logit + errors * np.array([[NOISE], [world.challengers_noise]])
        champions, challengers = np.logaddexp(0, np.where(labels, -noisy, noisy))
        yield Night(customers, labels, champions - challengers)


def trial(world: World, rng: np.random.Generator) -> dict[str, bool]:
    """Whether each way of judging promotes it."""
    at_the_gate, *nights = nights_of(world, rng)
    wins = (Resamples(at_the_gate.customers).mean(at_the_gate.gains)[1:] > 0).mean()
    promoted = {
        "one look": wins >= CONFIDENCE,
        "that look every night": wins >= CONFIDENCE,
        "ours": wins >= sequential.halved(CONFIDENCE),
    }
    for count in range(1, len(nights) + 1):
        customers, labels, gains = (
            np.concatenate([getattr(night, name) for night in nights[:count]]) for name in vars(nights[0])
        )
        draws, groups = Resamples(customers).mean(gains), len(np.unique(customers[labels]))
        promoted["that look every night"] |= (draws[1:] > 0).mean() >= CONFIDENCE
        promoted["ours"] |= groups >= MIN_GROUPS and sequential.sureness(draws, count, groups) >= sequential.halved(
            CONFIDENCE
        )
    return promoted


WORLDS = {
    "no better, new customers each night": World(),
    "no better, the same customers": World(same_customers=True),
    "no better, four positives a night": World(rows=300, base_logit=-5),
    "better by a fifth less noise": World(challengers_noise=0.8 * NOISE),
}


def main() -> None:
    trials, rng = int(sys.argv[1]) if sys.argv[1:] else 1000, np.random.default_rng(0)
    for name, world in WORLDS.items():
        outcomes = [trial(world, rng) for _ in range(trials)]
        print(name, {way: f"{np.mean([one[way] for one in outcomes]):.1%}" for way in outcomes[0]}, flush=True)


if __name__ == "__main__":
    main()

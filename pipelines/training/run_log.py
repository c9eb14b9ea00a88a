"""What a training run records in MLflow. Each of several trials is a child run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from heads.checksums import encode_record
from pipelines.registry.model_history import TrialSummary
from pipelines.session import Session
from pipelines.storage.records import read_derived
from pipelines.training.checkpoint import FORMAT_VERSION, RunFolder, TrainState, TrialState
from pipelines.training.job import TrainJob, Trial
from pipelines.training.launch import Curves
from pipelines.training.learner import peak_lr

if TYPE_CHECKING:
    from pipelines.registry.tracking import Run


@contextmanager
def resumed_run(session: Session, folder: RunFolder, key: str, command: str, subject: str) -> Iterator["Run"]:
    """The run that an interrupted command had opened under this `key`, or else a new one."""
    run_ids = (read_derived(folder.run_ids, FORMAT_VERSION) or {}).get("run_ids", {})
    with session.tracker.run(command, subject, resume=run_ids.get(key)) as run:
        folder.run_ids.write(encode_record({"run_ids": run_ids | {key: run.id}}, FORMAT_VERSION))
        yield run


def log_settings(run: "Run", trial: Trial) -> None:
    chosen = {"epochs": trial.epochs, "batch_size": trial.batch_size, "lr": peak_lr(trial.spec, trial.settings)}
    run.log_params({f"train.{key}": value for key, value in (trial.settings.model_dump() | chosen).items()})
    run.log_params({f"head.{key}": value for key, value in trial.spec.settings().items()})


def log_outcome(run: "Run", trial: Trial, state: TrialState) -> None:
    log_settings(run, trial)
    Curves(run).log(state.history)
    if state.error:
        run.log_tags({"riskheads.error": state.error})
    elif best := state.best:
        run.log_tags({"riskheads.conditioning": best.conditioning})
        run.log_metrics({"best_epoch": best.epoch, "best_step": best.step, "best_val_loss": best.loss})


def log_trials(session: Session, name: str, job: TrainJob, state: TrainState) -> list[TrialSummary]:
    summaries = []
    for index, (trial, outcome) in enumerate(zip(job.trials, state.trials, strict=True)):
        tried = " ".join(f"{key}={value}" for key, value in trial.tried.items())
        with resumed_run(session, job.folder, str(index), "trial", f"{name} {tried}"[:200]) as run:
            log_outcome(run, trial, outcome)
        best = None if outcome.error else outcome.best
        summaries.append(
            TrialSummary(
                settings=to_jsonable_python(trial.tried),
                run_id=run.id,
                epochs=len(outcome.history),
                best_epoch=best.epoch if best else 0,
                val_loss=best.unweighted_loss if best else None,
                val_auroc=best.auroc if best else None,
                val_average_precision=best.average_precision if best else None,
                registered=index == state.winner,
                error=outcome.error,
            )
        )
    return summaries

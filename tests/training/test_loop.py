"""The loop that Ray runs, run here without Ray."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from heads import danger_loss
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.features.cache import data_file
from pipelines.features.specs import make_spec
from pipelines.session import Session
from pipelines.training import checkpoint
from pipelines.training.checkpoint import RunFolder
from pipelines.training.feature_reads import fetch
from pipelines.training.loop import TrainLoop
from pipelines.training.request import TrainRequest
from pipelines.training.settings import TrainSettings
from tests.support import as_table, at, clips, customers, job_for, write

CPU = torch.device("cpu")
SMALL = {"hidden": 16}
STREAMED = 2e-5


@pytest.fixture
def make_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data_file, "ROW_GROUP_BYTES", 4096)

    def make(head, rows, options=None, tried=None, **settings):
        name = f"run{len(list(tmp_path.glob('*.parquet')))}"
        data, spec = at(write(tmp_path / f"{name}.parquet", rows)), make_spec(head, options or {})
        request = TrainRequest(name, spec, TrainSettings(**{"precision": "fp32"} | settings), data, tried=tried or {})
        return job_for(Session(at(".riskheads")), request, name)

    return make


def run(job, device=CPU):
    TrainLoop(job, device, fetch).run()
    return outcome(job)


def outcome(job):
    state, sections = checkpoint.load(job.folder.result)
    return state.trials[state.winner], sections


def crash_after(steps, trial):
    learner, left = trial.learners["guided"], [None] * steps
    step = learner.step
    learner.step = lambda *arguments: left.pop() or step(*arguments)


def elsewhere(job, name):
    return replace(job, folder=RunFolder(at(name)))


@pytest.mark.parametrize(
    ("head", "rows", "options"), [("danger", clips(400), {"hidden": 64}), ("probability", customers(400), {})]
)
def test_defaults_learn_from_400_rows_and_keep_the_best_epoch(make_job, head, rows, options, device):
    job = make_job(head, rows, options, precision="auto", epochs=12)
    state, sections = run(job, device)
    losses = [entry["val_loss"] for entry in state.history]
    untrained = run(make_job(head, rows, options, lr=0, epochs=1))[0].history[0]["val_loss"]
    assert min(losses) < 0.8 * untrained
    assert state.best.epoch == np.argmin(losses) + 1
    again = TrainLoop(elsewhere(job, "again"), device, fetch)
    [trial] = again.trials
    judged = trial.learners[state.best.conditioning]
    judged.averaged.head.load_state_dict(sections["best"])
    validation = again.validator.validate([judged])[judged]
    assert validation.loss == pytest.approx(min(losses), rel=1e-4)
    torch.testing.assert_close(again.ranks.gather_rows(validation.logits), sections["val"])


def test_it_stops_early_on_noise(make_job):
    state, _ = run(make_job("probability", customers(300) | {"label": customers(300, 1)["label"]}, lr=0.01, patience=2))
    assert len(state.history) == state.best.epoch + 2 < 20


@pytest.mark.parametrize("memory_gb", [None, STREAMED])
def test_the_epoch_loss_counts_every_row_once(make_job, memory_gb):
    rows = clips(101)
    job = make_job(
        "danger", rows, SMALL | {"dropout": 0}, lr=0, epochs=1, val_share=0, test_share=0, memory_gb=memory_gb
    )
    state, sections = run(job)
    head, valid = job.spec.task.build(), torch.tensor(rows["valid_frames"])
    head.load_state_dict(sections["best"])
    out = head(job.scaling.apply(torch.tensor(rows["belief_content"])), valid)
    expected = danger_loss(out, torch.tensor(job.train.targets.as_batch()["danger"]), valid)["loss"].item()
    assert state.history[0]["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert (checkpoint.load(job.folder.result).state.chunks > 1) == bool(memory_gb)


def test_sorted_input_trains_as_well_as_shuffled_even_when_streamed(make_job):
    table = as_table(customers(2000))
    jobs = [make_job("probability", rows, epochs=2, memory_gb=3 * STREAMED) for rows in (table, table.sort_by("label"))]
    shuffled, ordered = (run(job)[0].history[-1]["val_loss"] for job in jobs)
    assert ordered == pytest.approx(shuffled, abs=0.02)


def test_class_weights_move_the_predictions(make_job):
    plain, weighted = (
        run(make_job("probability", customers(400), epochs=3, class_weights=weights))[1]
        for weights in (None, {"likely": 20})
    )
    assert weighted["val"]["logits"].softmax(1)[:, 2].mean() > plain["val"]["logits"].softmax(1)[:, 2].mean() + 0.1


def test_a_seed_repeats_a_run_and_another_does_not(make_job):
    first, again, other = (
        run(make_job("danger", clips(80), SMALL, epochs=2, seed=seed))[1]["best"] for seed in (1, 1, 2)
    )
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["pma.queries"], other["pma.queries"])


@pytest.mark.parametrize("steps_before_the_crash", [3, 9, 14])
def test_a_resumed_run_ends_as_an_unbroken_one(make_job, monkeypatch, device, steps_before_the_crash):
    monkeypatch.setattr("pipelines.training.loop.WORK_PER_CHECKPOINT", 0)
    job = make_job("danger", clips(120), SMALL, epochs=3, memory_gb=STREAMED)
    expected_state, expected = run(elsewhere(job, "unbroken"), device)
    loop = TrainLoop(job, device, fetch)
    crash_after(steps_before_the_crash, loop.trials[0])
    with pytest.raises(IndexError):
        loop.run()
    assert job.folder.checkpoint.exists()
    state, found = run(job, device)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert [entry["train_loss"] for entry in state.history] == [entry["train_loss"] for entry in expected_state.history]


def ragged_clips(rows):
    """Of 2 to 8 frames, and one of 200."""
    columns, lengths = clips(rows), 2 + np.arange(rows) % 7
    for name in ("belief_content", "tta"):
        columns[name] = [values[-length:].tolist() for values, length in zip(columns[name], lengths, strict=True)]
        columns[name][5] = columns[name][6] * 25
    del columns["valid_frames"]
    return columns


HEADS_AND_ROWS = [
    ("danger", clips(300) | {"hazard": [None, 1, 2] * 100}, SMALL | {"n_hazards": 3}),
    ("danger", ragged_clips(300), SMALL),
    ("probability", customers(400), {}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "rows", "options"), HEADS_AND_ROWS)
def test_a_gpu_learns_what_a_cpu_does(make_job, head, rows, options):
    job = make_job(head, rows, options | {"dropout": 0}, epochs=3, batch_size=8)
    on_cpu, on_gpu = run(elsewhere(job, "cpu"))[0], run(job, torch.device("cuda"))[0]
    for loss in ("train_loss", "val_loss"):
        found, expected = ([epoch[loss] for epoch in state.history] for state in (on_gpu, on_cpu))
        assert found == pytest.approx(expected, rel=1e-3)


TRIED = {"train.seed": [1, 2], "train.batch_size": [16, 50], "train.patience": [1, 9]}


@pytest.mark.parametrize("memory_gb", [None, STREAMED])
@pytest.mark.parametrize(
    ("head", "rows", "options"), [("danger", clips(120), SMALL), ("probability", customers(500), {})]
)
def test_each_trial_ends_as_the_same_run_alone_and_the_rows_are_read_once(
    make_job, device, head, rows, options, memory_gb, monkeypatch
):
    def reads_of(job):
        reads = []
        TrainLoop(job, device, lambda some: reads.extend(some) or fetch(some)).run()
        return len(reads)

    monkeypatch.setattr(
        "pipelines.training.validation.FIRST_CHECK", 8 if memory_gb is None else 999
    )  # each reads alone
    shared = {"epochs": 6, "lr": 0.3, "memory_gb": memory_gb}
    job = make_job(head, rows, options, TRIED, **shared)
    reads, together = reads_of(job), checkpoint.load(job.folder.result).state
    most_reads = 0
    for trial, found in zip(job.trials, together.trials, strict=True):
        alone = make_job(
            head, rows, options, **shared, **{key[len("train.") :]: value for key, value in trial.tried.items()}
        )
        most_reads = max(most_reads, reads_of(alone))
        assert found.best == outcome(alone)[0].best
        assert [epoch.val_loss for epoch in found.history] == [epoch.val_loss for epoch in outcome(alone)[0].history]
    assert reads == most_reads
    assert len({len(trial.history) for trial in together.trials}) > 1
    assert together.winner == np.argmin([trial.best.loss for trial in together.trials])


def test_trials_resume_where_they_were_and_one_that_diverges_ends_alone(make_job, monkeypatch):
    monkeypatch.setattr("pipelines.training.loop.WORK_PER_CHECKPOINT", 0)
    job = make_job(
        "danger", clips(120), SMALL, {"train.lr": [1e30, 1e-3, 0.1]}, epochs=4, patience=1, memory_gb=STREAMED
    )
    expected = run(elsewhere(job, "unbroken"))[1]
    for steps_before_the_crash in (4, 9):
        loop = TrainLoop(job, CPU, fetch)
        crash_after(steps_before_the_crash, loop.trials[1])
        with pytest.raises(IndexError):
            loop.run()
    torch.testing.assert_close(run(job)[1], expected, atol=0, rtol=0)
    assert [bool(trial.error) for trial in checkpoint.load(job.folder.result).state.trials] == [True, False, False]


def test_a_peak_inside_the_first_epoch_is_caught(make_job):
    rows = customers(600, width=400) | {"label": customers(600, 1)["label"]}  # so that learning only harms
    state, _ = run(make_job("probability", rows, batch_size=4, epochs=1, val_share=0.3))
    assert 8 <= state.best.step < state.steps / 2


def test_only_the_leader_goes_on_once_the_race_is_costly(make_job, monkeypatch):
    monkeypatch.setattr("pipelines.training.trial_run.RACE_WORK", 0)
    state, _ = run(make_job("probability", customers(400), epochs=2))
    assert list(state.loss_sums) == [state.best.conditioning]


def test_a_non_finite_loss_stops_the_run(make_job):
    job = make_job("probability", customers(200), lr=1e30)
    with pytest.raises(RiskheadsError, match="non-finite"):
        run(job)
    assert not job.folder.result.exists()


def gradients(job):
    """Those of the last step. With a zero learning rate, every run takes it from the same weights."""
    loop = TrainLoop(job, CPU, fetch)
    learners = [learner for trial in loop.trials for learner in trial.learners.values()]
    loop.run()
    return [{name: parameter.grad for name, parameter in one.head.named_parameters()} for one in learners]


def as_rank(rank, jobs, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.save([gradients(job) for job in jobs], f"{store}.{rank}")


def test_two_ranks_compute_the_gradient_and_the_losses_of_one(make_job, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    frozen = {"lr": 0, "epochs": 1, "max_grad_norm": 1e9}
    options = SMALL | {"dropout": 0, "n_hazards": 3}
    jobs = [
        make_job(
            "danger", clips(101) | {"hazard": [None, 1, None, None, 2] * 20 + [0]}, options, batch_size=33, **frozen
        ),
        make_job("danger", clips(61), options, batch_size=1, **frozen),  # a rank without rows, and no hazard label
        make_job("probability", customers(203), {"dropout": 0}, class_weights="balanced", **frozen),
        make_job(
            "probability", customers(203), {"dropout": 0}, {"train.batch_size": [7, 50]}, memory_gb=4e-6, **frozen
        ),
    ]
    ranks = [
        multiprocessing.get_context("spawn").Process(target=as_rank, args=(rank, jobs, str(tmp_path / "store")))
        for rank in (0, 1)
    ]
    for process in ranks:
        process.start()
    alone = [elsewhere(job, f"alone{index}") for index, job in enumerate(jobs)]
    expected = [gradients(job) for job in alone]
    for rank, process in enumerate(ranks):
        process.join()
        torch.testing.assert_close(torch.load(tmp_path / f"store.{rank}"), expected, atol=1e-6, rtol=1e-4)
    for pair in zip(jobs, alone, strict=True):
        two, one = (outcome(job)[0].history[0] for job in pair)
        assert (two["train_loss"], two["val_loss"]) == pytest.approx((one["train_loss"], one["val_loss"]), rel=1e-5)


def test_targets_that_cannot_give_a_usable_model_are_refused_before_training(make_job):
    with pytest.raises(DataError, match="no training row has the headline class, likely"):
        make_job("probability", customers(60) | {"label": [0, 1] * 30})
    with pytest.raises(DataError, match="calm validation clips are too few"):
        make_job("danger", clips(100), {"alert_false_alarms": 0.01})


def test_a_damaged_checkpoint_is_not_resumed_from(make_job):
    job = make_job("probability", customers(100), epochs=2)
    expected = run(job)[1]
    content = bytearray(job.folder.checkpoint.read())
    content[-100] ^= 1
    job.folder.checkpoint.write(bytes(content))
    assert checkpoint.load(job.folder.checkpoint) is None
    torch.testing.assert_close(run(job)[1], expected, atol=0, rtol=0)


def test_loading_counts_as_progress(make_job):
    job, reported = make_job("probability", customers(400), epochs=1), []

    def watched(reads):
        for table in fetch(reads):
            reported.append(job.folder.progress.exists())
            yield table

    TrainLoop(job, CPU, watched).run()
    assert reported[:2] == [False, True]

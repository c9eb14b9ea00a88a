"""Ordinary steps in any order. After each, the published keys and scores are those of a dictionary in memory."""

import os
import shutil
from datetime import date, timedelta
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import riskheads
from pipelines import CacheWriter, DataError
from pipelines.registry.model_ref import ModelRef
from pipelines.storage.location import DAY
from tests.mishaps import clock_off_by, interrupted_at
from tests.support import score
from tests.telling import columns_of, pairs, published, telling_model, told_by, valued, write_values

STRENGTHS = (1.0, 0.5)
picks = st.integers(0, 7)


class Operator(RuleBasedStateMachine):
    def __init__(self, session, models, folder):
        super().__init__()
        self.session, self.models, self.strength = session, models, STRENGTHS[0]
        self.folder, self.features, self.cache = folder, folder / "features", folder / "caches/main"
        self.names, self.ids, self.values = count(), count(), (number / 100 for number in count(1))
        self.files = {}  # path to rows
        self.links = {}  # path to the file that it is a second name of
        self.imported = {}  # id to value
        self.written = {}  # a writer's source to its rows
        self.forgotten = set()  # ids, which stay in their files
        self.nights = []  # how many rows each published

    def fresh(self, rows):
        return valued([next(self.ids) for _ in range(rows)], next(self.values))

    def new_path(self):
        return self.features / f"day{next(self.names) % 3}/part-{next(self.names)}.parquet"

    def put(self, path, rows):
        self.files[write_values(path, rows)] = rows

    def file(self, pick):
        return list(self.files)[pick % len(self.files)]

    def alone(self, pick):
        """A file, once the others with its customers are deleted."""
        path = self.file(pick)
        for other in [other for other, rows in self.files.items() if other != path and rows == self.files[path]]:
            self.remove(other)
        return path

    def remove(self, path):
        self.drop_links(path)
        path.unlink()
        return self.files.pop(path)

    def drop_links(self, path):
        for link in [link for link, target in self.links.items() if target == path]:
            link.unlink()
            del self.links[link]

    def bring_in(self, **options):
        return riskheads.import_features("probability", self.features, to=self.cache, **options)

    def scored(self, data, out):
        score(self.session, self.models[self.strength], data, self.folder / out)
        return published(self.folder / out, self.strength)

    @property
    def cached(self):
        return [pair for pair in pairs(self.imported, *self.written.values()) if pair[0] not in self.forgotten]

    @initialize()
    def first_night(self):
        self.put(self.new_path(), self.fresh(4))
        with CacheWriter(self.cache, "probability", source="always") as writer:
            self.written["always"] = self.fresh(2)
            writer.write(**columns_of(self.written["always"]))
        self.import_everything()

    @rule(rows=st.integers(1, 5))
    def write_file(self, rows):
        self.put(self.new_path(), self.fresh(rows))

    @rule(pick=picks, then_import=st.booleans())
    def copy_file(self, pick, then_import):
        (copy := self.new_path()).parent.mkdir(exist_ok=True)
        self.files[shutil.copy(self.file(pick), copy)] = self.files[self.file(pick)]
        if then_import:
            self.import_everything()

    @rule(pick=picks, hard=st.booleans())
    def link_file(self, pick, hard):
        (link := self.new_path()).parent.mkdir(exist_ok=True)
        (os.link if hard else os.symlink)(self.file(pick), link)
        self.links[link] = self.file(pick)

    @rule(pick=picks)
    def rename_file(self, pick):
        path, renamed = self.file(pick), self.new_path()
        self.drop_links(path)
        renamed.parent.mkdir(exist_ok=True)
        self.files[path.rename(renamed)] = self.files.pop(path)

    @rule(pick=picks, then_import=st.booleans())
    def correct_file(self, pick, then_import):
        path = self.alone(pick)
        self.put(path, valued(self.files[path], next(self.values)))
        if then_import:
            self.import_everything()

    @rule(pick=picks, pieces=st.integers(1, 2), left_out=st.integers(0, 1), then_import=st.booleans())
    def rerun_job_under_new_names(self, pick, pieces, left_out, then_import):
        ids = list(self.remove(self.alone(pick)))
        ids = ids[left_out:] or ids
        for piece in range(min(pieces, len(ids))):
            self.put(self.new_path(), valued(ids[piece::pieces], next(self.values)))
        if then_import:
            self.import_everything()

    @precondition(lambda self: len(self.files) > 1)
    @rule(pick=picks)
    def delete_file(self, pick):
        self.remove(self.file(pick))

    @rule(pick=picks, meaning=st.sampled_from(["add", "replace"]))
    def overwrite_with_other_customers(self, pick, meaning):
        path = self.alone(pick)
        self.import_everything()
        earlier = self.files[path]
        self.put(path, self.fresh(3))
        if not earlier.keys() - self.forgotten:  # it has no rows to lose
            self.import_everything()
            return
        with pytest.raises(DataError, match="shares no key"):
            self.bring_in()
        assert self.scored(self.cache, "out") == self.cached
        result = self.bring_in(on_overwrite=meaning)
        retired = earlier if meaning == "replace" else {}
        assert (result["rows_imported"], result["rows_retired"]) == (3, len(retired.keys() - self.forgotten))
        self.imported = {key: value for key, value in self.imported.items() if key not in retired} | self.files[path]

    @rule()
    def import_everything(self):
        before, result = len(self.cached), self.bring_in()
        for rows in self.files.values():
            self.imported |= rows
        assert (before + result["rows_imported"] - result["rows_retired"], result["rows_repeated"]) == (
            len(self.cached),
            0,
        )

    @rule(source=st.sampled_from("ab"), seconds=st.sampled_from([0, -5, 5, -9 * DAY, 9 * DAY]), same_ids=st.booleans())
    def write_from_a_skewed_clock(self, source, seconds, same_ids):
        rows = valued(self.written[source], next(self.values)) if same_ids and source in self.written else self.fresh(2)
        with clock_off_by(seconds), CacheWriter(self.cache, "probability", source=source) as writer:
            writer.write(**columns_of(rows))
        self.written[source] = rows

    @precondition(lambda self: len({tuple(rows) for rows in self.files.values()}) > 1)
    @rule(pick=picks)
    def forget_file(self, pick):
        path = self.alone(pick)
        self.drop_links(path)
        self.import_everything()
        assert riskheads.forget(self.cache, source=path).rows_retired == len(self.files[path].keys() - self.forgotten)
        assert self.bring_in()["rows_imported"] == 0
        for key in self.remove(path):
            del self.imported[key]

    @precondition(lambda self: len(self.imported) > 1)
    @rule(pick=picks, killed_at=st.sampled_from([99, 99, 3, 5, 7, 9]))
    def forget_a_customer(self, pick, killed_at):
        self.import_everything()
        key, scores = [*self.imported, *self.written.get("a", ())][-1 - pick % len(self.imported)], self.folder / "out"
        (ids := self.folder / "ids.csv").write_text(f"customer_id\n{key}\n")
        with interrupted_at(killed_at):
            riskheads.forget(self.cache, ids=ids, scores=scores)
        riskheads.forget(self.cache, ids=ids, scores=scores)
        self.forgotten.add(key)
        assert key not in dict(published(scores, self.strength))

    @rule()
    def review_the_highest(self):
        riskheads.review(str(self.models[self.strength]), self.cache, top=3, to=self.folder / "queue.parquet")
        queue = told_by(pq.read_table(self.folder / "queue.parquet"), self.strength)
        assert set(queue) <= set(self.cached)
        assert sorted(value for _, value in queue) == sorted(value for _, value in self.cached)[-3:]

    @rule()
    def publish_a_night_with_a_shadow_and_monitor_it(self):
        night = date(2020, 1, 1) + timedelta(len(self.nights))
        session, [challenger] = (
            self.session,
            [one for strength, one in self.models.items() if strength != self.strength],
        )
        session.registry.point("challenger", challenger)
        entry = (
            f"name: model, version: {self.models[self.strength].number}, data: {self.cache}, to: nights, shadow: true"
        )
        (self.folder / "nightly.yaml").write_text(f"models: [{{{entry}}}]")
        assert riskheads.nightly(self.folder / "nightly.yaml", date=night).models[0].shadows == [challenger.number]
        assert published(self.folder / f"nights/date={night}", self.strength) == self.cached
        self.nights.append(len(self.cached))
        assert [one.rows for one in riskheads.monitor(self.folder / "nights").nights] == self.nights

    @rule()
    def change_model(self):
        self.strength = STRENGTHS[1 - STRENGTHS.index(self.strength)]

    @rule()
    def export_the_model_and_adopt_it_again(self):
        exported = riskheads.export(str(self.models[self.strength]), to=self.folder / "model.safetensors")
        adopted = riskheads.register("probability", exported.file, name="model")
        version = self.session.registry.resolve(ModelRef("model", adopted.model_version))
        self.models = self.models | {self.strength: version}

    @rule(write=st.integers(1, 8))
    def interrupt_import(self, write):
        before = self.cached
        with interrupted_at(write):
            self.bring_in()
        meanwhile = self.scored(self.cache, "out")
        self.bring_in()
        for rows in self.files.values():
            self.imported |= rows
        assert meanwhile in (before, self.cached)

    @rule(write=st.integers(1, 7))
    def interrupt_scoring(self, write):
        with interrupted_at(write):
            score(self.session, self.models[self.strength], self.cache, self.folder / "out", rescore=True)
        assert published(self.folder / "out", self.strength) == self.cached

    @rule()
    def score_the_files_themselves(self):
        hard_links = [self.files[path] for link, path in self.links.items() if not link.is_symlink()]
        assert self.scored(self.features, "direct") == pairs(*self.files.values(), *hard_links)

    @rule(pick=picks)
    def predict_in_memory(self, pick):
        path = self.file(pick)
        predicted = riskheads.load(str(self.models[self.strength])).predict(pq.read_table(path))
        assert told_by(predicted, self.strength) == pairs(self.files[path])

    @rule()
    def score_with_a_copy_of_the_cache(self):
        shutil.copytree(self.cache, self.folder / "caches/copy")
        with CacheWriter(self.folder / "caches/other", "probability", source="all") as writer:
            writer.write(**columns_of(other := self.fresh(3)))
        self.change_model()
        assert self.scored(self.folder / "caches", "all") == sorted(2 * self.cached + pairs(other))
        assert self.scored(self.folder / "caches/other", "other") == pairs(other)
        shutil.rmtree(self.folder / "caches/copy")

    @invariant()
    def the_cache_publishes_the_dictionary(self):
        assert self.scored(self.cache, "out") == self.cached


def test_any_sequence_of_ordinary_steps_publishes_the_right_rows(session, tmp_path):
    models, folders = {strength: telling_model(session, strength) for strength in STRENGTHS}, count()
    budget = settings(max_examples=max(1, settings().max_examples // 5), stateful_step_count=20)
    run_machine(lambda: Operator(session, models, Path(tmp_path, str(next(folders)))), settings=budget)

"""Damage to any file that we store gives the right result, or a refusal whose remedy gives it."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from pipelines.base.errors import RiskheadsError
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from pipelines.session import Session
from tests.support import at, import_, read, score
from tests.telling import pairs, published, telling_model, write_values

FILES = {name: {10 * index + row: (1 + row) / 4 for row in range(5)} for index, name in enumerate("abc")}
DAY = "2026-03-01"
KINDS = {
    "cache file": "cache/rows-*",
    "commit record": "cache/_riskheads/commits/*",
    "cache header": "cache/_riskheads/layout.json",
    "receipt": "cache/_riskheads/pending/*",
    "saved scores": ".riskheads/scores/*/*/*",
    "workspace record": ".riskheads/*.json",
    "weights": ".riskheads/mlflow/artifacts/**/weights.safetensors",
    "model record": ".riskheads/mlflow/artifacts/**/head/*.json",
    "published scores": "out/scores.parquet",
}


def flipped(content, place, bit):
    changed = bytearray(content)
    changed[int(place * (len(content) - 1))] ^= 1 << bit
    return bytes(changed)


places = st.floats(0, 1) | st.integers(0, 999).map(lambda thousandths: thousandths / 999)
damages = st.tuples(places, st.integers(0, 7) | st.none())


def damage(file, place, bit):
    """One flipped bit or, with no `bit`, a cut."""
    content = file.read_bytes()
    file.write_bytes(content[: int(place * (len(content) - 1))] if bit is None else flipped(content, place, bit))


@contextmanager
def restored_afterwards(*folders):
    for folder in folders:
        shutil.copytree(folder, f"backup/{folder}")
    try:
        yield
    finally:
        for folder in folders:
            shutil.rmtree(folder)
            shutil.move(f"backup/{folder}", folder)
        shutil.rmtree("backup")


def night(rescore):
    session = Session(at(".riskheads"))
    import_(session, "probability", "features", "cache")
    score(session, session.registry.resolve(ModelRef.parse("model")), "cache", "out", rescore=rescore)


def follow(remedy, file):
    """Do as the message says."""
    if "delete" in remedy:
        file.unlink()
    elif "make it an empty file" in remedy:
        file.write_bytes(b"")
    else:
        assert "repeat the `train` or `register`" in remedy
        session = Session(at(".riskheads"))
        promoting.promote(session, telling_model(session), None)


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_right_or_the_remedy_makes_it_so(session, kind):
    for name, values in FILES.items():
        write_values(f"features/{name}.parquet", values, as_of=[DAY] * len(values))
    promoting.promote(session, version := telling_model(session), None)
    night(rescore=False)
    renews_the_model = kind in ("weights", "model record")

    @settings(
        max_examples=settings().max_examples // (20 if renews_the_model else 4), suppress_health_check=list(HealthCheck)
    )
    @given(st.integers(0, 9), damages, st.booleans())
    @example(0, (0.5, None), False)
    @example(0, (0.99, 6), True)
    def check(pick, how, rescore):
        with restored_afterwards("cache", "out", ".riskheads/scores", ".riskheads/mlflow/artifacts"):
            files = sorted(Path().glob(KINDS[kind]))
            file = files[pick % len(files)]
            original = file.read_bytes()
            damage(file, *how)
            if kind == "receipt":  # as after a kill just before the commit
                shutil.rmtree("cache/_riskheads/commits")
            try:
                night(rescore)
            except RiskheadsError as refusal:
                follow(refusal.remedy, file)
                night(rescore)
            assert published("out") == pairs(*FILES.values())
            assert set(pq.read_table("out")["as_of"].to_pylist()) == {DAY}
        file.write_bytes(original)
        session.registry.point("champion", version)

    check()


def test_no_byte_of_a_cache_file_changes_its_rows_unnoticed(session):
    import_(session, "probability", write_values("a.parquet", FILES["a"], as_of=[DAY] * 5), "cache")
    [file], (table, features, _) = Path("cache").glob("rows-*"), read("probability", "cache")
    content, refused = file.read_bytes(), 0
    for place in range(0, len(content), 7):
        file.write_bytes(flipped(content, place / (len(content) - 1), place % 8))
        try:
            found = read("probability", "cache")
        except RiskheadsError:
            refused += 1
        else:
            assert (found[0], found[1].tolist()) == (table, features.tolist())
    assert refused > len(content) / 8

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipelines.training.epoch_plan import EMPTY, Batches, chunks


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 6), st.integers(1, 50), st.integers(1, 9))
def test_every_row_is_used_once_and_all_ranks_take_the_same_steps(group_sizes, count, batch_size, ranks):
    group_of, rng, used = np.repeat(np.arange(len(group_sizes)), group_sizes), np.random.default_rng(0), []
    for chunk in chunks(group_of, count, rng):
        batches = Batches.of(chunk, batch_size, rng)
        shares = [batches.share(rank, ranks) for rank in range(ranks)]
        assert len({share.shape for share in shares}) == 1
        for whole, joined in zip(batches.rows, np.hstack(shares), strict=True):
            assert sorted(whole[whole != EMPTY]) == sorted(joined[joined != EMPTY])
            assert 1 <= (whole != EMPTY).sum() <= batch_size
        assert all(EMPTY not in batches.rows_to_load(rank, ranks) for rank in range(ranks))
        used += batches.rows[batches.rows != EMPTY].tolist()
    assert sorted(used) == list(range(len(group_of)))


def test_sorted_input_gives_mixed_batches():
    group_of, rng = np.arange(64_000) // 100, np.random.default_rng(0)
    for chunk in chunks(group_of, 10, rng):
        late = (Batches.of(chunk, 64, rng).rows >= 48_000).mean(1)
        assert np.abs(late - 0.25).max() < 0.05

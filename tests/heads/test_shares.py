import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from heads.probability import shares


@given(seed=st.integers(0, 99), classes=st.integers(2, 6), rows=st.integers(20, 400))
def test_each_band_gets_its_share_and_the_first_the_highest_scores(seed, classes, rows):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.ones(classes), rows).astype(np.float32)
    order = rng.permutation(classes).tolist()
    wanted = {index: rng.uniform(0, 0.7 / classes) for index in order[:-1]}
    bands = shares.assign(chances, shares.fit_cut_offs(chances, wanted))
    assert [(bands == index).sum() for index in wanted] == [max(1, round(share * rows)) for share in wanted.values()]
    first = order[0]
    assert chances[bands == first, first].min() > chances[bands != first, first].max()


def test_equal_scores_share_a_band_and_a_constant_flags_nothing():
    chances = np.repeat(np.float32([[0.1, 0.9], [0.5, 0.5], [0.9, 0.1]]), [4, 50, 46], axis=0)
    assert shares.assign(chances, shares.fit_cut_offs(chances, {1: 0.1})).sum() == 4
    assert shares.assign(chances[4:54], shares.fit_cut_offs(chances[4:54], {1: 0.1})).sum() == 0

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heads import ProbabilityHead, ProbabilityHeadConfig
from tests.support import golden

CASE = golden("probability_case")
HEAD = ProbabilityHead(ProbabilityHeadConfig(hidden_dim=32, mlp_hidden=16)).eval()
HEAD.load_state_dict(golden("probability_weights"))


def test_outputs_and_loss_match_the_original():
    logits = HEAD(CASE["hidden_states"])
    found = {
        "pooled": HEAD.pool(CASE["hidden_states"]),
        "logits": logits,
        "loss": HEAD.compute_loss(logits, CASE["label"]),
        "score": HEAD.score(logits),
        "band": HEAD.predict_band(logits),
    }
    for name, value in found.items():
        torch.testing.assert_close(value, CASE[name], atol=1e-5, rtol=0)


def test_parameter_count():
    assert ProbabilityHead().num_parameters() == 263_171


@given(st.lists(st.integers(1, 80), min_size=6, max_size=6))
def test_only_transactions_enter_the_mean(lengths):
    states, kept = CASE["hidden_states"].clone(), [min(length, 64) for length in lengths]
    for row, length in enumerate(kept):
        states[row, length:] = math.nan
    expected = torch.stack([states[row, :length].mean(0) for row, length in enumerate(kept)])
    torch.testing.assert_close(HEAD.pool(states, torch.tensor(lengths)), expected)


def test_a_short_row_needs_its_length():
    with pytest.raises(ValueError, match="tx_length"):
        HEAD(CASE["hidden_states"][:, :10])


def test_it_computes_in_fp32_whatever_it_is_given():
    states = CASE["hidden_states"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        logits = HEAD(states)
    torch.testing.assert_close(logits, HEAD(states.float()), atol=1e-6, rtol=0)

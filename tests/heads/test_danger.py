import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heads import DangerHead, danger_loss, danger_targets
from tests.support import golden

CASE = golden("danger_case")
FRAMES, VALID, TARGET = CASE["belief_content"], CASE["valid_frames"], CASE["danger"]


@pytest.fixture
def head():
    head = DangerHead(in_dim=48, hidden=32, n_hazards=8)
    head.load_state_dict(golden("danger_weights"))
    return head.eval()


def test_outputs_and_losses_match_the_original(head):
    out = head(FRAMES, VALID)
    out |= danger_loss(out, TARGET, VALID)
    for name in CASE.keys() - {"belief_content", "valid_frames", "danger"}:
        torch.testing.assert_close(out[name], CASE[name], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("hazards", "count"), [(0, 13_772_802), (8, 14_825_994)])
def test_parameter_count(hazards, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in DangerHead(10240, n_hazards=hazards).parameters()) == count


@pytest.mark.parametrize("padding", [math.nan, math.inf])
def test_padding_reaches_no_output_loss_or_gradient(head, padding):
    out = head(FRAMES.masked_fill(~VALID[..., None], padding), VALID)
    loss = danger_loss(out, TARGET.masked_fill(~VALID, padding), VALID)["loss"]
    loss.backward()
    for name, value in out.items():
        torch.testing.assert_close(value, CASE[name], atol=1e-5, rtol=0)
    torch.testing.assert_close(loss, CASE["loss"])
    assert all(p.grad.isfinite().all() for p in head.parameters())


def test_a_clip_with_no_valid_frame_is_refused(head):
    with pytest.raises(ValueError, match=r"no valid frame .* \[2\]"):
        head(FRAMES, VALID & (torch.arange(6) != 2)[:, None])


def test_hazard_loss_covers_only_the_labelled_rows(head):
    out, hazard = head(FRAMES, VALID), torch.tensor([3, -1, -1, 0, -1, -1])
    expected = torch.nn.functional.cross_entropy(out["hazard_logits"][[0, 3]], hazard[[0, 3]])
    torch.testing.assert_close(danger_loss(out, TARGET, VALID, hazard=hazard)["loss"], CASE["loss"] + 0.5 * expected)


def test_bf16_features_are_accepted(head):
    torch.testing.assert_close(head(FRAMES.bfloat16(), VALID)["clip"], CASE["clip"], atol=0.02, rtol=0)


def test_targets():
    tta = torch.tensor([-1, 0, 1, 2, 5, 5.01, math.inf, math.nan])
    expected = [1, 1, 1 / (1 + math.exp(-2)), 0.5, 1 / (1 + math.exp(6)), 0.05, 0.05, 0.05]
    assert danger_targets(tta).tolist() == pytest.approx(expected, abs=1e-6)


@given(st.floats(0.5, 5), st.floats(-1, 5), st.floats(-1, 5))
def test_targets_never_fall_as_the_event_nears(lead, one, other):
    nearer, further = danger_targets(torch.tensor(sorted([one, other])), lead)
    assert nearer >= further

"""The networks themselves go through torch's exporters."""

import numpy as np
import onnxruntime
import pytest
import torch

from heads import DangerHead, ProbabilityHead, ProbabilityHeadConfig
from tests.support import WIDTH

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name")
BATCH, LENGTH = torch.export.Dim("batch"), torch.export.Dim("length")


def danger_rows(rows, length):
    valid = torch.arange(length) <= torch.arange(rows)[:, None]
    return torch.randn(rows, length, WIDTH).masked_fill(~valid[..., None], torch.nan), valid


def probability_rows(rows, length):
    states, valid = danger_rows(rows, length)
    return states, valid.sum(1)


@pytest.fixture(params=["danger", "probability"])
def case(request):
    """A network, what makes its rows, and their dynamic axes."""
    torch.manual_seed(0)
    both = {0: BATCH, 1: LENGTH}
    if request.param == "danger":
        return DangerHead(WIDTH, hidden=16, n_hazards=3).eval(), danger_rows, (both, both)
    config = ProbabilityHeadConfig(hidden_dim=WIDTH, num_tx_positions=4, mlp_hidden=8)
    return ProbabilityHead(config).eval(), probability_rows, (both, {0: BATCH})


def test_torch_export_gives_what_eager_does(case):
    network, rows, axes = case
    traced = rows(2, 3)
    torch.testing.assert_close(torch.export.export(network, traced).module()(*traced), network(*traced))
    dynamic = torch.export.export(network, traced, dynamic_shapes=axes).module()
    for inputs in (rows(1, 1), rows(7, 6)):
        torch.testing.assert_close(dynamic(*inputs), network(*inputs))


def test_onnx_export_gives_what_eager_does_and_nan_where_it_raises(case):
    network, rows, axes = case
    program = torch.onnx.export(network, rows(2, 3), dynamic_shapes=axes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    features, mask = rows(7, 6)

    def run():
        names = [one.name for one in session.get_inputs()]
        return session.run(None, dict(zip(names, (features.numpy(), mask.numpy()), strict=True)))

    with torch.no_grad():
        eager = network(features, mask)
    eager = eager if isinstance(eager, dict) else {"clip": eager}
    for found, expected in zip(run(), eager.values(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)

    mask[0] = 0
    with pytest.raises(ValueError, match=r"no valid frame|tx_length must be"):
        network(features, mask)
    clip = dict(zip(eager, run(), strict=True))["clip"]
    assert (np.isnan(clip[0]).all(), np.isfinite(clip[1:]).all()) == (True, True)

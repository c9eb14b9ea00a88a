"""A private Ray as a guest on the user's machine."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from pipelines.runtime.scratch_folder import ScratchFolder
from tests.support import ROOT, names_in, write

ROWS = 150_000  # their numbers alone make a read task of over 1 MiB


@pytest.mark.ray
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no GPU")
def test_many_rows_train_from_a_user_install_beside_an_unusable_gpu_and_into_a_pipe(session, tmp_path):
    """One test, since starting Ray is most of its time."""
    rows = np.arange(ROWS)
    pooled = np.eye(3, dtype=np.float32)[rows % 3]
    write(tmp_path / "in.parquet", {"customer_id": rows, "pooled": pooled, "label": rows % 3})
    home = tmp_path / "home"
    user_site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": home / ".local"}))
    user_site.parent.mkdir(parents=True)
    user_site.symlink_to(sysconfig.get_path("purelib"))
    env = os.environ | {"HOME": str(home), "PYTHONPATH": str(ROOT), "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    settings = "--set=train.epochs=1 --set=train.batch_size=4096 --set=head.mlp_hidden=8"
    # The reader becomes a child of the command, and outlasts it.
    line = f'exec "$0" -m pipelines train probability in.parquet --name=model {settings} --json > >(sort; echo done)'

    ended = subprocess.run(["bash", "-c", line, sys._base_executable], env=env, capture_output=True, text=True)

    assert ended.returncode == 0, ended.stderr
    printed, last_word = ended.stdout.splitlines()
    layout = session._store.client.get_run(json.loads(printed)["run_id"]).data.tags["riskheads.layout"]
    assert (last_word, layout[-3:], ended.stderr.count("can't use the GPU")) == ("done", "CPU", 1)
    assert "1 GPU" not in ended.stderr


def test_only_the_folders_of_ended_commands_are_cleared(tmp_path):
    claim = "import pathlib, sys, pipelines.runtime.scratch_folder as s; s.ScratchFolder(pathlib.Path(sys.argv[1]))"
    in_use = ScratchFolder(tmp_path)
    subprocess.run([sys.executable, "-c", claim, tmp_path], cwd=ROOT, check=True)
    (tmp_path / "rhubarb").mkdir()
    assert len(names_in(tmp_path)) == 3
    newest = ScratchFolder(tmp_path)
    assert set(names_in(tmp_path)) == {in_use.path.name, newest.path.name, "rhubarb"}

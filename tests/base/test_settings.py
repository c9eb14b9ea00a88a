import pickle
import re

import pytest

from pipelines.base.errors import DataError, UsageError
from pipelines.base.redaction import redact
from pipelines.base.result import ModelResult
from pipelines.base.settings import parse_settings
from pipelines.features.specs import make_spec
from pipelines.registry.model_ref import ModelRef
from pipelines.runtime.workers import Workers
from pipelines.training.settings import train_config


def test_yaml_means_what_it_says_and_set_wins(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_bytes(b"\xef\xbb\xbftrain:\r\n  lr: 3e-4\r\n  epochs: 9\r\nhead:\r\n  classes: [no, yes, 007]\r\n")
    config = train_config(file, parse_settings(["train.epochs=2", "train.class_weights.yes=3"]))
    assert (config.train.lr, config.train.epochs, config.train.class_weights) == (3e-4, 2, {"yes": 3})
    assert make_spec("probability", config.head).options.classes == ("no", "yes", "007")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("trian.lr=3", "Did you mean train?"),
        ("head.hiden=3", "Did you mean head.hidden?"),
        ("train.lr=fast", "train.lr: Input should be a valid number"),
        ("train.lr=nan", "finite"),
        ("head.hidden=30", "multiple of 4"),
        ("train.lr", "has no '='"),
    ],
)
def test_a_wrong_setting_is_named(setting, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_spec("danger", train_config(None, parse_settings([setting])).head)


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("train:\n  lr: 1\n  lr: 2\n")
    with pytest.raises(UsageError, match=r"line 3, column 3: lr is given twice"):
        train_config(tmp_path / "config.yaml", {})


def test_workers():
    assert [Workers.parse(text) for text in ("2", "1:4", None)] == [Workers(2, 2), Workers(1, 4), None]
    for text in ("0", "4:1", "two"):
        with pytest.raises(UsageError):
            Workers.parse(text)


def test_model_references():
    found = [str(ModelRef.parse(text)) for text in ("a", "a/3", "a@b", "models:/a/3", "models:/a@b")]
    assert found == ["a@champion", "a/3", "a@b", "a/3", "a@b"]
    for text in ("../a", "a' or name like '%", ""):
        with pytest.raises(UsageError):
            ModelRef.parse(text)


def test_errors_cross_processes_and_hide_credentials():
    result = ModelResult(model_name="a", model_version=1)
    error = pickle.loads(pickle.dumps(DataError("at https://me:s@e/cret@host/x", "do this", result)))
    assert (type(error), str(error), error.result) == (DataError, "at https://***@host/x\ndo this", result)
    assert "cret" not in repr(error)
    assert redact("models:/name@champion s3://bucket/a@b") == "models:/name@champion s3://bucket/a@b"

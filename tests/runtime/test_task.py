import pytest

from pipelines.runtime import task


class Failing:
    def __init__(self, *errors):
        self.errors = list(errors)

    def run(self, shards, device):
        if self.errors:
            raise self.errors.pop()
        return "done"


def test_only_an_object_stores_failure_is_retried_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(task, "RETRY_PAUSES", (0, 0))
    slow_down = OSError("AWS Error SLOW_DOWN during GetObject operation")
    assert task.run_task(Failing(slow_down, slow_down), [], None) == "done"
    for errors in ([slow_down] * 3, [OSError("Couldn't deserialize thrift")]):
        with pytest.raises(OSError, match=str(errors[0])):
            task.run_task(Failing(*errors), [], None)

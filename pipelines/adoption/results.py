"""What `register` gives."""

from typing import Any

from pipelines.base.result import ModelResult


class RegisterResult(ModelResult):
    run_id: str | None
    options: dict[str, Any]  # the head's settings
    assumed: list[str]

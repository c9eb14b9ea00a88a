"""What `submit` gives."""

from dataclasses import dataclass

from pydantic import ConfigDict

from pipelines.base.result import Result


class SubmitResult(Result):
    """Also has the keys of the JSON that the job printed, if it did."""

    model_config = ConfigDict(extra="allow")

    job_id: str
    submitted: bool


@dataclass(frozen=True)
class JobEnd:
    exit_code: int
    message: str  # Ray's last word on it

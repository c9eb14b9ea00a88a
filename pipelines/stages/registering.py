"""`register`: adopt a user's state dict as a model version."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from heads.model import Model
from heads.specs import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.base.model_ref import CHALLENGER, checked_name
from pipelines.base.progress import note
from pipelines.base.storage import Location, digest
from pipelines.data.bundle import Bundle
from pipelines.data.specs import make_spec, spec_class
from pipelines.data.tensor_source import load_tensors
from pipelines.stages.session import Session

# What DDP, torch.compile and a wrapping module put before the head's own names.
WRAPPER_DEPTH = 3
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "head", "head_state_dict", "module", "")


def register(
    session: Session, head: str, file: Location, name: str, backbone: str | None, options: dict[str, Any]
) -> dict[str, Any]:
    checked_name(name)
    model = adopt(head, file, backbone, options)
    assumed = model.spec.assumptions()
    for assumption in assumed:
        note(f"Assumed {assumption}, which weights don't reveal; change it with --set.")
    weights = xxhash.xxh3_128_hexdigest(safetensors.torch.save(model.weights))
    identity = digest(head, model.spec.model_dump(), backbone, weights)
    if version := session.registry.find(name, identity):
        note(f"{version} already has these weights and options.")
    else:
        with session.tracker.run("register", name) as run:
            run.log_params(
                {"head": head, "weights": file}
                | {f"head.{key}": value for key, value in model.spec.model_dump().items()}
            )
            version = session.registry.add(name, Bundle(model), run, identity, {"adopted_from": file.name})
    session.registry.point(CHALLENGER, version)
    return {
        **version.names(),
        "run_id": version.run_id,
        "options": model.spec.model_dump(mode="json", exclude_none=True),
        "assumed": assumed,
    }


def adopt(head: str, file: Location, backbone: str | None, options: dict[str, Any]) -> Model:
    kind = spec_class(head)
    if not file.info().is_file:
        raise UsageError(f"There is no file at {file}.", "Give a .safetensors or .pt state dict.")
    with ExitStack() as cleanup:
        found = {
            place: (weights, sizes) for place, weights, sizes in _candidates(kind, load_tensors(file, cleanup), "")
        }
        usual = [place for place in found if place.partition(".")[0] in USUAL_KEYS] or list(found)
        if (len(found) > 1 and len(usual) > 1) or not found:
            problem = f"holds several {head} heads, under {', '.join(found)}" if found else f"holds no {head} head"
            raise DataError(f"{file} {problem}.", "Check the head's name, or save just that head's state dict.")
        if len(found) > 1:
            note(f"Took the weights under {usual[0]}, of: {', '.join(found)}")
        weights, sizes = found[usual[0]]
        weights = {key: value.float().contiguous().clone() for key, value in weights.items()}
    spec = make_spec(head, options | sizes)
    if clash := [key for key in sizes if str(options.get(key, sizes[key])) != str(sizes[key])]:
        raise UsageError(
            f"head.{clash[0]} is {sizes[clash[0]]} in these weights, not {options[clash[0]]}.", "Leave it out."
        )
    model = Model(spec, weights, backbone)
    try:
        model.head()
    except RuntimeError as error:
        raise DataError(f"{file} is not a whole {head} head: {' '.join(str(error).split())[:600]}") from error
    if bad := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise DataError(f"{file} has NaN or Inf in {bad[0]}.", "Use an earlier checkpoint.")
    return model


def _candidates(
    kind: type[HeadSpec], content: Any, place: str
) -> Iterator[tuple[str, dict[str, Tensor], dict[str, Any]]]:
    """Every state dict of this head in `content`, whether nested in dicts or behind name prefixes."""
    if not isinstance(content, Mapping):
        return
    tensors = {str(key): value for key, value in content.items() if isinstance(value, torch.Tensor)}
    prefixes = {
        "".join(f"{step}." for step in key.split(".")[:depth]) for key in tensors for depth in range(WRAPPER_DEPTH + 1)
    }
    for prefix in sorted(prefixes):
        weights = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        try:
            yield f"{place}{prefix}".rstrip("."), weights, kind.options_from_weights(weights)
        except (KeyError, ValueError, TypeError):
            continue
    for key, value in content.items():
        yield from _candidates(kind, value, f"{place}{key}.")

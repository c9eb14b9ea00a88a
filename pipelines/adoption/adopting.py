"""Finding a head's weights in a user's checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from heads.model import Model
from heads.rows.conversion import to_tensor
from heads.spec import Head, SettingValues
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import note
from pipelines.features.files.tensor_files import load_tensors
from pipelines.features.specs import head_called, make_spec
from pipelines.storage.location import Location

# What DDP, torch.compile, FSDP and activation checkpointing put in a name, around the head or any part of it.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
PREFIX_DEPTH = 3  # of the modules that may hold the head
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "head", "head_state_dict", "module", "")
KEYS_SHOWN = 8


@dataclass(frozen=True)
class _Candidate:
    place: str
    weights: dict[str, Tensor]
    sizes: SettingValues


def adopt(head: str, file: Location, backbone: str | None, options: SettingValues) -> Model:
    kind = head_called(head)
    if not file.info().is_file:
        raise UsageError(f"There is no file at {file}.", "Give a .safetensors or .pt state dict.")
    found = _only_candidate(kind, file)
    weights = {key: value.detach().float().contiguous().clone() for key, value in found.weights.items()}
    sizes = found.sizes
    for key, size in sizes.items():
        if key in options and str(options[key]) != str(size):
            raise UsageError(f"head.{key} is {size} in these weights, not {options[key]}.", "Leave it out.")
    model = Model(make_spec(head, options | sizes), weights, backbone)
    try:
        model.head()
    except RuntimeError as error:
        one_line = " ".join(str(error).split())
        raise DataError(f"{file} is not a whole {head} head: {one_line[:600]}") from error
    for key, value in weights.items():
        if not value.isfinite().all():
            raise DataError(f"{file} has NaN or Inf in {key}.", "Use an earlier checkpoint.")
    return model


def _only_candidate(kind: Head, file: Location) -> _Candidate:
    dicts = dict(_state_dicts(load_tensors(file), ""))
    found: list[_Candidate] = []
    for place, tensors in dicts.items():
        found += _candidates(kind, place, tensors)
    remedy = "Check the head's name, or save just that head's state dict."
    if not found:
        keys = [place + key for place, tensors in dicts.items() for key in tensors]
        shown = ", ".join(keys[:KEYS_SHOWN])
        if len(keys) > KEYS_SHOWN:
            shown += f" and {len(keys) - KEYS_SHOWN:,} more"
        raise DataError(f"{file} holds no {kind.kind} head; its tensors are {shown or 'none'}.", remedy)
    places = ", ".join(candidate.place for candidate in found)
    usual = [candidate for candidate in found if candidate.place.partition(".")[0] in USUAL_KEYS] or found
    if len(usual) > 1:
        raise DataError(f"{file} holds several {kind.kind} heads, under {places}.", remedy)
    if len(found) > 1:
        note(f"Took the weights under {usual[0].place}, of: {places}")
    return usual[0]


def _state_dicts(content: Any, place: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The tensors of each dict in `content`, however nested, by where it is."""
    if isinstance(content, Mapping):
        yield place, {str(key): to_tensor(value) for key, value in content.items() if _is_weight(value)}
        for key, value in content.items():
            yield from _state_dicts(value, f"{place}{key}.")
    elif isinstance(content, list | tuple):
        for index, value in enumerate(content):
            yield from _state_dicts(value, f"{place}{index}.")


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _candidates(kind: Head, place: str, tensors: dict[str, Tensor]) -> Iterator[_Candidate]:
    unwrapped = {WRAPPERS.sub("", key): value for key, value in tensors.items()}
    if len(unwrapped) == len(tensors):  # else the wrappers' names are what tells two heads apart
        tensors = unwrapped
    prefixes = {""}
    for key in tensors:
        prefix = ""
        for module in key.split(".")[:PREFIX_DEPTH]:
            prefix += f"{module}."
            prefixes.add(prefix)
    for prefix in sorted(prefixes):
        weights = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        try:
            yield _Candidate(f"{place}{prefix}".rstrip("."), weights, kind.task.options_from_weights(weights))
        except (KeyError, ValueError, TypeError):
            continue

"""Tracing a head into an ONNX graph, and running one. The ONNX libraries are imported only here, on use."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

from heads.model import Model
from heads.rows import Arrays
from heads.spec import Export
from pipelines.base.process_state import environment

OPSET = 18  # the lowest that the exporter writes directly, so that older runtimes load the file
TRACED_ROWS, TRACED_LENGTH = 2, 3  # a size of 1 would be taken for a constant
CHATTY_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
ORT_ERRORS_ONLY = 3
SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"  # when its tracer is first imported
_TRACING = Lock()  # torch.export keeps its state in globals


@dataclass(frozen=True)
class Graph:
    content: bytes
    inputs: list[str]
    outputs: list[str]


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Around `trace` and `run`: they print nothing, send nothing, and draw none of the caller's random numbers."""
    with _TRACING, ExitStack() as restore:
        # onnxruntime reads this as it starts, and by then its own switch is too late for the first event.
        restore.enter_context(environment({"ORT_DISABLE_TELEMETRY": "1"}))
        if SET_BY_TORCH not in os.environ:
            restore.callback(os.environ.pop, SET_BY_TORCH, None)
        restore.enter_context(torch.random.fork_rng(devices=[]))
        restore.enter_context(torch.autocast("cpu", enabled=False))  # the caller's would be traced too
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, CHATTY_LOGGERS):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def trace(model: Model, part: Export, metadata: Mapping[str, str]) -> Graph:
    inputs = part.inputs(torch.zeros(TRACED_ROWS, TRACED_LENGTH, model.spec.width or 0, dtype=torch.float32))
    axes = (torch.export.Dim("batch"), torch.export.Dim("length"))
    program = torch.onnx.export(
        part.module(model.head()).eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=part.output_names(),
        dynamic_shapes=[dict(enumerate(axes[: values.ndim])) for values in inputs.values()],
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    return Graph(program.model_proto.SerializeToString(), list(inputs), part.output_names())


def run(file: Path, inputs: Mapping[str, Tensor]) -> Arrays:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller started it before us
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ORT_ERRORS_ONLY
    options.intra_op_num_threads = 1  # a pool pins its threads, and complains where a container forbids that
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    return {output.name: values for output, values in zip(session.get_outputs(), outputs, strict=True)}

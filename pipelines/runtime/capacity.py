"""What a Ray has to work with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

USUAL_CPUS_PER_GPU = 4  # assumed until a node with a GPU is up


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    is_here: bool


@dataclass(frozen=True)
class Capacity:
    cpus_by_node: list[int]
    gpus: int
    cpus_per_gpu: int
    may_grow: bool  # an autoscaler can add nodes, so what is there now is no limit

    @property
    def cpus(self) -> int:
        return sum(self.cpus_by_node)

    @classmethod
    def of(cls, nodes: Sequence[Node], gpus_on_demand: int) -> Self:
        cpus_by_node = [int(node.cpus) for node in nodes if node.cpus >= 1]
        gpus = max(gpus_on_demand, int(sum(node.gpus for node in nodes)))
        cpus_per_gpu = min((int(node.cpus // node.gpus) for node in nodes if node.gpus), default=USUAL_CPUS_PER_GPU)
        has_no_workers_yet = not (cpus_by_node or gpus)
        return cls(cpus_by_node, gpus, cpus_per_gpu, may_grow=gpus_on_demand > 0 or has_no_workers_yet)

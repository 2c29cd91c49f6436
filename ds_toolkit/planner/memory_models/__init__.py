"""What each engine allocates besides the pass itself, followed from DeepSpeed's and DDP's source.

Each is told of a step's landmarks in order, and keeps a tally of bytes by purpose.
"""

from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, PARTS, MemoryModel, Sampling, Setup, Teacher
from ds_toolkit.planner.memory_models.zero3 import Zero3
from ds_toolkit.planner.memory_models.zero12 import Zero12

__all__ = ["GRADIENT_WIDTH", "PARTS", "MemoryModel", "Sampling", "Setup", "Teacher", "memory_model_class"]


def memory_model_class(strategy: Strategy) -> type[MemoryModel]:
    return (MemoryModel, Zero12, Zero12, Zero3)[strategy.zero_stage]

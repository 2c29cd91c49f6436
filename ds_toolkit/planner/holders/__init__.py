"""What each engine allocates besides the pass itself, followed from DeepSpeed's and DDP's source.

Each is told of a step's landmarks in order, and keeps a tally of bytes by purpose.
"""

from ds_toolkit.planner.holders.base import PARTS, Holder, Setup
from ds_toolkit.planner.holders.zero3 import Zero3
from ds_toolkit.planner.holders.zero12 import Zero12
from ds_toolkit.strategy import Strategy

__all__ = ["PARTS", "Holder", "Setup", "holder_class"]


def holder_class(strategy: Strategy) -> type[Holder]:
    return (Holder, Zero12, Zero12, Zero3)[strategy.zero_stage]

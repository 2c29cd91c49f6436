"""What DeepSpeed's AutoTP offers no switch for."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from peft.tuners import lora


def looking_inside_adapters() -> AbstractContextManager[Any]:
    """Let AutoTP find the layers within a LoRA layer, which it would take for one layer since that shows a `weight`."""
    return patch.object(lora.Linear, "weight", None)

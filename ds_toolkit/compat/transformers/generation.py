"""Having `generate` go on from a cache."""

from contextlib import AbstractContextManager
from functools import wraps
from typing import Any
from unittest.mock import patch


def continuing(model: Any) -> AbstractContextManager[Any]:
    """Tell the model that no pass within this is over a prompt.

    `generate` takes each call's first pass for one, and Mamba would then multiply a new token by the whole mask.
    """
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def for_a_later_pass(*arguments: Any, **options: Any) -> Any:
        return prepare(*arguments, **options | {"is_first_iteration": False})

    return patch.object(model, "prepare_inputs_for_generation", for_a_later_pass)

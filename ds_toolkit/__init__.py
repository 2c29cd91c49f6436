"""Fine-tune Hugging Face models on DeepSpeed: any strategy, the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ds_toolkit.errors import UserError
from ds_toolkit.utils.version import __version__

if TYPE_CHECKING:
    from ds_toolkit.api.generation import generate
    from ds_toolkit.api.model import Model
    from ds_toolkit.parallel.dispatch import deparallelize, parallelize, placement_table

__all__ = ["Model", "UserError", "__version__", "deparallelize", "generate", "parallelize", "placement_table"]

_HOMES = {"Model": "api.model", "generate": "api.generation"}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line need not import torch."""
    if name in __all__:
        return getattr(import_module(f"ds_toolkit.{_HOMES.get(name, 'parallel.dispatch')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

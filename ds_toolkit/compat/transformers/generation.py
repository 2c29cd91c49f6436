"""Use the private parts of `generate`: its default settings, and continuing from a key-value cache."""

from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from ds_toolkit.compat.patching import patched


def fill_generation_defaults(config: Any) -> None:
    """Give a generation config's unset fields the defaults that `generate` would give them."""
    config.update(**config._get_default_generation_params(), defaults_only=True)


def continuing(model: Any) -> AbstractContextManager[Any]:
    """Tell the model that every forward pass inside the `with` block decodes one token, and none reads a prompt.

    `generate` treats the first pass of each call as the prompt's. Mamba would then multiply the one new token by the
    attention mask of the whole sequence.
    """
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def for_a_later_pass(*arguments: Any, **options: Any) -> Any:
        return prepare(*arguments, **options | {"is_first_iteration": False})

    return patched(model, "prepare_inputs_for_generation", for_a_later_pass)

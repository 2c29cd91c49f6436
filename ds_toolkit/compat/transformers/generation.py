"""Use the private parts of generation: default settings, continuing from a key-value cache, and response templates."""

from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from ds_toolkit.compat.patching import patched


def fill_generation_defaults(config: Any) -> None:
    """Give a generation config's unset fields the defaults that `generate` would give them."""
    config.update(**config._get_default_generation_params(), defaults_only=True)


def known_response_templates() -> list[dict[str, Any]]:
    """Return the templates with which `transformers serve` parses the replies of models that bring none."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    return list(_RESPONSE_TEMPLATE_FALLBACKS.values())


def continuing(model: Any) -> AbstractContextManager[Any]:
    """Let a call of `generate` inside the `with` block continue from the cache of an earlier call.

    `generate` normally tells the model that a call's first forward pass reads the whole prompt. When generation
    continues, that pass has only one new token. Mamba would then wrongly multiply this token by the attention mask of
    the whole sequence. This patch marks every pass as a later pass.
    """
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def for_a_later_pass(*arguments: Any, **options: Any) -> Any:
        return prepare(*arguments, **options | {"is_first_iteration": False})

    return patched(model, "prepare_inputs_for_generation", for_a_later_pass)

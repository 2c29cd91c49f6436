"""Store the input flags that a classifier or an embedding model was trained with, such as --text_columns.

Later commands reuse these flags. They are stored in the tokenizer's config, because that is saved with the model in
checkpoints, in exports and on the hub.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ds_toolkit.config.parsing import convert
from ds_toolkit.config.settings import FLAGS
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head, is_reward_model

KEY = "ds_toolkit_inputs"


@dataclass(frozen=True)
class StoredInputs:
    """The input flags that a classifier or an embedding model was trained with. Each field is named after its flag."""

    text_columns: list[str] | None = None
    target_column: str | None = None
    # Only a classifier stores these two. An embedding model stores its prefix with its prompts.
    source_prefix: str | None = None
    label_separator: str | None = None

    @classmethod
    def of(cls, tokenizer: Any, config: Any, head: Head) -> "StoredInputs":
        """Read the input flags that the model was trained with from its tokenizer's config.

        All fields are None if the flags were stored for a different kind of output head than `head`.
        """
        stored = getattr(tokenizer, "init_kwargs", {}).get(KEY)
        if stored is None or is_reward_model(config):
            return cls()
        try:
            if stored["head"] != head.name:
                return cls()
            return cls(**{name: convert(name, value, FLAGS[name].type) for name, value in stored["flags"].items()})
        except (AttributeError, KeyError, TypeError, UserError):
            raise UserError(f"{KEY} in the model's tokenizer_config.json is damaged. Remove that entry.") from None

    @property
    def columns(self) -> list[str]:
        return [name for name in (*(self.text_columns or ()), self.target_column) if name]

    def entry(self, head: Head) -> dict[str, Any]:
        """Return these values as an entry for the tokenizer's config."""
        return {KEY: {"head": head.name, "flags": {name: value for name, value in asdict(self).items() if value}}}


def configure_tokenizer(tokenizer: Any, entries: Mapping[str, Any]) -> None:
    """Set entries of the tokenizer's config, so that they apply now and are also saved with the tokenizer."""
    for name, value in entries.items():
        tokenizer.init_kwargs[name] = value
        if name != KEY:
            setattr(tokenizer, name, value)

"""How a model was prompted in training, kept with its tokenizer so that it is prompted the same way afterwards.

The tokenizer's config goes wherever the model does: into checkpoints, exports and the hub.
"""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from ds_toolkit.config.facts import Fact
from ds_toolkit.config.parsing import convert
from ds_toolkit.config.settings import FLAGS, Settings, flags_with
from ds_toolkit.data.examples import asked
from ds_toolkit.data.fields import Fields, by_plain_name, plain_name
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import is_reward_model
from ds_toolkit.models.source import ModelSource

logger = logging.getLogger(__name__)

KEY = "ds_toolkit_prompt_format"
_COLUMN_FLAGS = ("source_column", "target_column", "dataset_text_field")


@dataclass(frozen=True)
class PromptFormat:
    """The flags that shaped a run's prompts."""

    flags: dict[str, Any] = field(default_factory=dict)
    # The flags that named its columns, which hold for any file that has those.
    columns: dict[str, Any] = field(default_factory=dict)
    # What a bare prompt becomes: a "chat" turn, a "source" before its line break, or "text" to go on from.
    asks: str | None = None

    @classmethod
    def of_training(cls, rows: Rows, settings: Settings) -> "PromptFormat":
        shapes = [part.shape for part in rows.each_source]
        has_plain_pairs = any(shape.is_pair and not shape.is_chat for shape in shapes)
        flags = settings.values_with(Fact.FORMAT) | {"apply_chat_template": rows.shape.is_chat and not has_plain_pairs}
        flags = {name: value for name, value in flags.items() if value}
        if "system_prompt" in flags:
            # Left open, the system prompt would imply it.
            flags.setdefault("apply_chat_template", False)
        columns = {name: getattr(settings, name) for name in _COLUMN_FLAGS if getattr(settings, name)}
        return cls(flags, columns, "chat" if rows.shape.is_chat else "source" if rows.shape.ask is asked else "text")

    @classmethod
    def stored_in(cls, source: ModelSource) -> "PromptFormat":
        """What the model remembers, which is nothing if another program trained it."""
        is_prompted = source.head.generates or is_reward_model(source.config)
        stored = getattr(source.tokenizer, "init_kwargs", {}).get(KEY) if is_prompted else None
        if stored is None:
            return cls()
        try:
            # A model from elsewhere may set these flags and no others.
            flags, columns = (
                {name: convert(name, stored[part][name], FLAGS[name].type) for name in names if name in stored[part]}
                for part, names in (("flags", flags_with(Fact.FORMAT)), ("columns", _COLUMN_FLAGS))
            )
            return cls(flags, columns, stored["asks"])
        except (KeyError, TypeError, UserError):
            raise UserError(f"{KEY} in the model's tokenizer_config.json is damaged. Remove that entry.") from None

    def store_in(self, tokenizer: Any) -> None:
        tokenizer.init_kwargs[KEY] = asdict(self)

    def applied_to(self, settings: Settings) -> Settings:
        """The settings with these flags, where the user gave no others."""
        if taken := [f"--{name}" for name, value in self.flags.items() if value and name not in settings.given]:
            logger.info(f"Prompting as in training, with its {' and '.join(taken)}.")
        return settings.with_defaults(self.flags)

    def naming_columns(self, settings: Settings, fields: Fields, needs_targets: bool) -> Settings:
        """The settings with these columns, if the user named none and the rows have them."""
        needed = [column for flag, column in self.columns.items() if needs_targets or flag != "target_column"]
        if (
            settings.given & set(_COLUMN_FLAGS)
            or not needed
            or {*map(plain_name, needed)} - by_plain_name(fields).keys()
        ):
            return settings
        return settings.updated(self.columns)

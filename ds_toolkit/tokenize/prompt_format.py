"""How a model was prompted in training, kept with its tokenizer so that it is prompted the same way afterwards.

The tokenizer's files go wherever the model does: into checkpoints, exports and the hub. Other programs read the
format from its chat template (`served_template.py`). The toolkit reads the flags, and the template as training had it.
"""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ds_toolkit.compat.patching import patched
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.parsing import convert
from ds_toolkit.config.settings import FLAGS, Settings, flags_with
from ds_toolkit.data.examples import asked
from ds_toolkit.data.fields import Fields, by_plain_name, plain_name
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import is_reward_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize import served_template
from ds_toolkit.tokenize.chat import IN_THINKING_MODE
from ds_toolkit.tokenize.reasoning import THINKING_MODE
from ds_toolkit.tokenize.rendered import RENDERED

logger = logging.getLogger(__name__)

KEY = "ds_toolkit_prompt_format"
# The template as training had it, and a checksum of the one that was saved in its place.
_TEMPLATE_KEY = "ds_toolkit_training_template"
_COLUMN_FLAGS = ("source_column", "target_column", "dataset_text_field")
_RUN_FILES = ("run.json", "checkpoint.json")


@dataclass(frozen=True)
class PromptFormat:
    """The flags that shaped a run's prompts."""

    # Those that were set. --apply_chat_template is off unless it is among them.
    flags: dict[str, Any] = field(default_factory=dict)
    # The flags that named its columns, which hold for any file that has those.
    columns: dict[str, Any] = field(default_factory=dict)
    # What a bare prompt becomes: a "chat" turn, a "source" before its line break, or "text" to go on from.
    # None for a model that another program trained.
    asks: str | None = None
    # Whether its prompts were plain text with an answer, which a template must then write as they were.
    is_plain: bool = False

    def after_training(self, rows: Rows, settings: Settings, is_decoder: bool) -> "PromptFormat":
        """The format of a model that had this one, and was then trained on these rows."""
        shapes = [part.schema for part in rows.each_source]
        plain_pairs = [shape for shape in shapes if shape.is_pair and not shape.is_chat]
        flags = {name: value for name, value in settings.values_with(Fact.FORMAT).items() if value}
        remarks = rows.remarks()
        if rows.schema.is_chat or RENDERED in remarks:
            asks, is_plain = "chat", False
            flags["apply_chat_template"] = not plain_pairs or RENDERED in remarks
            if len(systems := rows.distinct("system")) == 1 and any(systems):
                flags["system_prompt"] = systems.pop()
            if IN_THINKING_MODE in remarks and remarks[IN_THINKING_MODE].mean() > 1 / 2:
                flags["chat_template_kwargs"] = THINKING_MODE | flags.get("chat_template_kwargs", {})
        elif plain_pairs:
            breaks_lines = self.asks == "source" or any(shape.ask is asked for shape in plain_pairs)
            asks, is_plain = "source" if breaks_lines else "text", is_decoder
        elif settings.applies_chat_template:
            # Documents and tokens have no prompts, and leave the format as it was.
            asks, is_plain = "chat", False
        else:
            asks, is_plain = self.asks or "text", self.is_plain
        columns = {name: getattr(settings, name) for name in _COLUMN_FLAGS if getattr(settings, name)}
        if not any(shape.is_chat or shape.is_pair for shape in shapes) and "target_column" in self.columns:
            columns = self.columns
        elif "source_column" in columns and "target_column" in self.columns and settings.task != "causal_lm":
            # Preferences and rewards have no column of answers to name.
            columns = {"target_column": self.columns["target_column"]} | columns
        return PromptFormat({"apply_chat_template": False} | flags, columns or self.columns, asks, is_plain)

    @classmethod
    def stored_in(cls, source: ModelSource) -> "PromptFormat":
        """What the model remembers, which is nothing if another program trained it."""
        if not (source.head.generates or is_reward_model(source.config)):
            return cls()
        stored = cls.kept_by(source.tokenizer)
        folder = source.adapter or source.weights
        if not stored.asks and folder and any((Path(folder) / name).exists() for name in _RUN_FILES):
            # The first release kept no format, and put no plain prompt through a template.
            return cls({"apply_chat_template": False})
        return stored

    @classmethod
    def kept_by(cls, tokenizer: Any) -> "PromptFormat":
        stored = getattr(tokenizer, "init_kwargs", {}).get(KEY)
        if stored is None:
            return cls()
        try:
            # A model from elsewhere may set these flags and no others.
            flags, columns = (
                {name: convert(name, stored[part][name], FLAGS[name].type) for name in names if name in stored[part]}
                for part, names in (("flags", flags_with(Fact.FORMAT)), ("columns", _COLUMN_FLAGS))
            )
            # ed0f5b4 did not record it, and saved an instruct model with a template that training had left out.
            is_plain = stored.get("is_plain", stored["asks"] == "source" and tokenizer.chat_template)
            return cls({"apply_chat_template": False} | flags, columns, stored["asks"], bool(is_plain))
        except (KeyError, TypeError, UserError):
            raise UserError(f"{KEY} in the model's tokenizer_config.json is damaged. Remove that entry.") from None

    def store_in(self, tokenizer: Any) -> None:
        # Before any step, so that a template which cannot take the format costs no work.
        self.template_for_servers(tokenizer)
        tokenizer.init_kwargs[KEY] = asdict(self)

    def template_for_servers(self, tokenizer: Any) -> served_template.Template | None:
        prefix = self.flags.get("source_prefix", "")
        if self.is_plain:
            return served_template.for_plain_prompts(tokenizer, prefix, adds_line_break=self.asks == "source")
        if self.asks != "chat" or not tokenizer.chat_template:
            template: served_template.Template | None = tokenizer.chat_template
            return template
        variables = self.flags.get("chat_template_kwargs", {})
        return served_template.with_defaults(tokenizer, self.flags.get("system_prompt"), prefix, variables)

    def applied_to(self, settings: Settings) -> Settings:
        """The settings with these flags, where nothing else has set them."""
        flags = {
            name: value
            for name, value in self.flags.items()
            if name not in settings.given and getattr(settings, name) == FLAGS[name].default
        }
        if settings.chat_template or settings.system_prompt:
            flags.pop("apply_chat_template", None)
        elif not (settings.apply_chat_template or flags.get("apply_chat_template")) and self.asks != "chat":
            flags.pop("system_prompt", None)
        if taken := [f"--{name}" for name, value in flags.items() if value]:
            logger.info(f"Prompting as the model was trained, with its {' and '.join(taken)}.")
        return settings.updated(flags)

    @property
    def has_prompts(self) -> bool:
        """Whether the model has learnt to answer prompts, and not only to continue documents."""
        return self.is_plain or self.asks in ("chat", "source")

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


def restore_training_template(tokenizer: Any) -> None:
    """Give a saved model's tokenizer the template that training had, unless another has taken the saved one's place."""
    stored = getattr(tokenizer, "init_kwargs", {}).pop(_TEMPLATE_KEY, None)
    if isinstance(stored, dict) and stored.get("saved") == _checksum(tokenizer.chat_template):
        tokenizer.chat_template = stored.get("template")


def save_as_served(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer with the chat template that prompts the model as it was trained. Only the files change."""
    with (
        patched(tokenizer, "chat_template", tokenizer.chat_template),
        patched(tokenizer, "init_kwargs", dict(tokenizer.init_kwargs)),
    ):
        restore_training_template(tokenizer)
        trained, served = tokenizer.chat_template, PromptFormat.kept_by(tokenizer).template_for_servers(tokenizer)
        if served != trained:
            tokenizer.chat_template = served
            tokenizer.init_kwargs[_TEMPLATE_KEY] = {"template": trained, "saved": _checksum(served)}
        tokenizer.save_pretrained(folder)


def _checksum(template: served_template.Template | None) -> str:
    """A checksum that outlasts a change of line ends, and of the order of named templates."""
    named = template if isinstance(template, dict) else {"default": template or ""}
    return xxhash.xxh3_64_hexdigest(repr([(name, named[name].splitlines()) for name in sorted(named)]).encode())

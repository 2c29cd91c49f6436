"""Stores how a model was prompted in training, so that it is prompted in the same way afterwards.

This "prompt format" includes the system prompt, --source_prefix, and whether a chat template was applied. It is saved
in the tokenizer's files, because those files accompany the model into checkpoints, exports and the hub.

The format is saved twice. For this toolkit, it is saved as flag values in the tokenizer's config. For other programs,
it is built into the saved chat template (see `served_template.py`).
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import xxhash

from ds_toolkit.compat.patching import patched
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.parsing import convert
from ds_toolkit.config.settings import FLAGS, Settings, flags_with
from ds_toolkit.data.examples import RowSchema, asked
from ds_toolkit.data.fields import Fields, by_plain_name, plain_name
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import is_reward_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize import served_template
from ds_toolkit.tokenize.chat import IN_THINKING_MODE
from ds_toolkit.tokenize.reasoning import THINKING_MODE
from ds_toolkit.tokenize.rendered import RENDERED
from ds_toolkit.utils.notices import notify

KEY = "ds_toolkit_prompt_format"
# The key of the chat template that training used, and of a checksum of the template that was saved in its place.
_TEMPLATE_KEY = "ds_toolkit_training_template"
_COLUMN_FLAGS = ("source_column", "target_column", "dataset_text_field")
_RUN_FILES = ("run.json", "checkpoint.json")


@dataclass(frozen=True)
class PromptFormat:
    """The flags that determined how a training run wrote its prompts."""

    # The format flags that were set. --apply_chat_template counts as off unless it is among them.
    flags: dict[str, Any] = field(default_factory=dict)
    # The run's column flags. They apply to any later file that has the same columns.
    columns: dict[str, Any] = field(default_factory=dict)
    # How a plain prompt is given to the model: as a user turn ("chat"), followed by a line break ("source"), or as text
    # to continue ("text"). None if another program trained the model. It is stored under the key "asks".
    prompt_kind: str | None = None
    # Whether training used plain prompts with answers. The saved chat template must then reproduce that plain text.
    is_plain: bool = False

    def after_training(self, rows: Rows, settings: Settings, is_decoder: bool) -> "PromptFormat":
        """Return the prompt format to save with the model after this run has trained it on `rows`.

        `self` is the format that the model had before the run.
        """
        schemas = [part.schema for part in rows.each_source]
        plain_pairs = [schema for schema in schemas if schema.is_pair and not schema.is_chat]
        flags = {name: value for name, value in settings.values_with(Fact.FORMAT).items() if value}
        remarks = rows.remarks()
        if rows.schema.is_chat or RENDERED in remarks:
            prompt_kind, is_plain = "chat", False
            flags["apply_chat_template"] = not plain_pairs or RENDERED in remarks
            if len(systems := rows.distinct("system")) == 1 and any(systems):
                flags["system_prompt"] = systems.pop()
            if IN_THINKING_MODE in remarks and remarks[IN_THINKING_MODE].mean() > 1 / 2:
                flags["chat_template_kwargs"] = THINKING_MODE | flags.get("chat_template_kwargs", {})
        elif plain_pairs:
            breaks_lines = self.prompt_kind == "source" or any(schema.ask is asked for schema in plain_pairs)
            prompt_kind, is_plain = "source" if breaks_lines else "text", is_decoder
        elif settings.applies_chat_template:
            # Documents and pre-tokenised rows contain no prompts, so they leave the format unchanged.
            prompt_kind, is_plain = "chat", False
        else:
            prompt_kind, is_plain = self.prompt_kind or "text", self.is_plain
        columns = {name: getattr(settings, name) for name in _COLUMN_FLAGS if getattr(settings, name)}
        if not any(schema.is_chat or schema.is_pair for schema in schemas) and "target_column" in self.columns:
            columns = self.columns
        elif "source_column" in columns and "target_column" in self.columns and settings.task != "causal_lm":
            # Preference and reward data name no target column, so keep the one from earlier training.
            columns = {"target_column": self.columns["target_column"]} | columns
        return PromptFormat({"apply_chat_template": False} | flags, columns or self.columns, prompt_kind, is_plain)

    @classmethod
    def stored_in(cls, source: ModelSource) -> "PromptFormat":
        """Return the prompt format that is saved with a model. It is empty if another program trained the model."""
        if not (source.head.generates or is_reward_model(source.config)):
            return cls()
        stored = cls.from_tokenizer(source.tokenizer)
        folder = source.adapter or source.weights
        if not stored.prompt_kind and folder and any((Path(folder) / name).exists() for name in _RUN_FILES):
            # The first release stored no format, and never applied a chat template to plain prompts.
            return cls({"apply_chat_template": False})
        return stored

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "PromptFormat":
        """Return the format that is stored in a tokenizer's config, or an empty format if there is none."""
        stored = getattr(tokenizer, "init_kwargs", {}).get(KEY)
        if stored is None:
            return cls()
        try:
            # The model may come from anyone, so accept only format flags and column flags, and validate their values.
            flags, columns = (
                {name: convert(name, stored[part][name], FLAGS[name].type) for name in names if name in stored[part]}
                for part, names in (("flags", flags_with(Fact.FORMAT)), ("columns", _COLUMN_FLAGS))
            )
            # Older model folders lack "is_plain", so it is inferred. Their chat template may be an instruct model's,
            # which training did not use.
            is_plain = stored.get("is_plain", stored["asks"] == "source" and tokenizer.chat_template)
            return cls({"apply_chat_template": False} | flags, columns, stored["asks"], bool(is_plain))
        except (KeyError, TypeError, UserError):
            raise UserError(f"{KEY} in the model's tokenizer_config.json is damaged. Remove that entry.") from None

    def store_in(self, tokenizer: Any) -> None:
        # Build the template now, so that a template that cannot express the format is refused before training starts.
        self.template_for_servers(tokenizer)
        tokenizer.init_kwargs[KEY] = {
            "flags": self.flags,
            "columns": self.columns,
            "asks": self.prompt_kind,
            "is_plain": self.is_plain,
        }

    def template_for_servers(self, tokenizer: Any) -> served_template.Template | None:
        """Return the chat template to save with the model, so that an inference server prompts it as training did."""
        prefix = self.flags.get("source_prefix", "")
        if self.is_plain:
            return served_template.for_plain_prompts(tokenizer, prefix, adds_line_break=self.prompt_kind == "source")
        if self.prompt_kind != "chat" or not tokenizer.chat_template:
            return cast(served_template.Template | None, tokenizer.chat_template)
        variables = self.flags.get("chat_template_kwargs", {})
        return served_template.with_defaults(tokenizer, self.flags.get("system_prompt"), prefix, variables)

    def applied_to(self, settings: Settings) -> Settings:
        """Return `settings` with unset prompt flags, such as --system_prompt, filled in from the model's training."""
        flags = {
            name: value
            for name, value in self.flags.items()
            if name not in settings.given and getattr(settings, name) == FLAGS[name].default
        }
        if settings.chat_template or settings.system_prompt:
            flags.pop("apply_chat_template", None)
        elif not (settings.apply_chat_template or flags.get("apply_chat_template")) and self.prompt_kind != "chat":
            flags.pop("system_prompt", None)
        if taken := [f"--{name}" for name, value in flags.items() if value]:
            notify(f"Prompting as the model was trained, with its {' and '.join(taken)}.")
        return settings.updated(flags)

    @property
    def has_prompts(self) -> bool:
        """Whether the model was trained to answer prompts, rather than only to continue documents."""
        return self.is_plain or self.prompt_kind in ("chat", "source")

    def naming_columns(self, settings: Settings, fields: Fields, needs_targets: bool) -> Settings:
        """Return `settings` with the column flags, such as --source_column, that the model was trained with.

        `settings` is returned unchanged if the user has named a column, or if the row `fields` lacks one of the
        columns.
        """
        needed = [column for flag, column in self.columns.items() if needs_targets or flag != "target_column"]
        if (
            settings.given & set(_COLUMN_FLAGS)
            or not needed
            or {*map(plain_name, needed)} - by_plain_name(fields).keys()
        ):
            return settings
        return settings.updated(self.columns)


class Prompting:
    """Prompts a model as it was prompted in training, and stores this run's prompt format for later runs.

    `stored` is the format that was saved with the model. `settings` are the run's settings, with unset flags filled in
    from that format.
    """

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source, self.stored = source, PromptFormat.stored_in(source)
        restore_training_template(source.tokenizer)
        self.settings = settings = self.stored.applied_to(settings)
        if settings.apply_chat_template is None and not source.config.is_encoder_decoder:
            has_template = bool(getattr(source.tokenizer, "chat_template", None))
            self.settings = replace(settings, apply_chat_template=has_template or bool(settings.system_prompt))

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        """Return the `RowSchema` for a file of texts, prompts with answers, or chats.

        The columns that the model was trained on are tried first.
        """
        needs_targets = split != "test"
        settings = self.stored.naming_columns(self.settings, fields, needs_targets)
        schema = recognise(fields, settings, source, needs_targets)
        if settings is self.settings or schema.is_pair or schema.is_chat:
            return schema
        # With the stored column names, these rows would be read as plain documents, and any answers in them would be
        # missed. So try again without those names.
        try:
            return recognise(fields, self.settings, source, needs_targets)
        except UserError:
            if self.stored.has_prompts and not settings.dataset_text_field:
                raise
            return schema

    def with_prompt_column(self, fields: Fields) -> Settings:
        """Return the settings with --source_column defaulting to the prompt column of the model's earlier training.

        --target_column is left as it is.
        """
        named = self.stored.naming_columns(self.settings, fields, needs_targets=False)
        return replace(self.settings, source_column=named.source_column)

    def store(self, rows: Rows, split: str) -> None:
        """Write the prompt format of the training rows into the tokenizer, so that it is saved with the model.

        Rows of other splits are ignored.
        """
        if split == "train" and self.source.tokenizer is not None:
            is_decoder = not self.source.config.is_encoder_decoder
            self.stored.after_training(rows, self.settings, is_decoder).store_in(self.source.tokenizer)


def restore_training_template(tokenizer: Any) -> None:
    """Give a loaded tokenizer the chat template that training used, in place of the template saved for servers.

    If someone has edited or replaced the saved template since, their version is kept.
    """
    stored = getattr(tokenizer, "init_kwargs", {}).pop(_TEMPLATE_KEY, None)
    if isinstance(stored, dict) and stored.get("saved") == _checksum(tokenizer.chat_template):
        tokenizer.chat_template = stored.get("template")


def save_as_served(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer with a chat template that prompts the model as training did.

    Only the saved files get that template. The `tokenizer` object is left unchanged.
    """
    with (
        patched(tokenizer, "chat_template", tokenizer.chat_template),
        patched(tokenizer, "init_kwargs", dict(tokenizer.init_kwargs)),
    ):
        restore_training_template(tokenizer)
        trained, served = (
            tokenizer.chat_template,
            PromptFormat.from_tokenizer(tokenizer).template_for_servers(tokenizer),
        )
        if served != trained:
            tokenizer.chat_template = served
            tokenizer.init_kwargs[_TEMPLATE_KEY] = {"template": trained, "saved": _checksum(served)}
        tokenizer.save_pretrained(folder)


def _checksum(template: served_template.Template | None) -> str:
    """Return a chat template's checksum. It ignores the kind of line ending, and the order of named templates."""
    named = template if isinstance(template, dict) else {"default": template or ""}
    return xxhash.xxh3_64_hexdigest(repr([(name, named[name].splitlines()) for name in sorted(named)]).encode())

"""Prompting a model in the format that it was trained with, and storing this run's format for the next stage."""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.prompt_format import PromptFormat, restore_training_template


class Prompting:
    """A model's stored `PromptFormat`, and the run's settings with that format filled in wherever no flag is set."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source, self.stored = source, PromptFormat.stored_in(source)
        restore_training_template(source.tokenizer)
        self.settings = settings = self.stored.applied_to(settings)
        if settings.apply_chat_template is None and not source.config.is_encoder_decoder:
            has_template = bool(getattr(source.tokenizer, "chat_template", None))
            self.settings = replace(settings, apply_chat_template=has_template or bool(settings.system_prompt))

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        """Return the schema of texts, pairs or chats. The columns that the model was trained on are tried first."""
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
        """Return the settings with the column that held the prompts in training, and no column for the answers."""
        named = self.stored.naming_columns(self.settings, fields, needs_targets=False)
        return replace(self.settings, source_column=named.source_column)

    def store(self, rows: Rows, split: str) -> None:
        """Write the training rows' format into the tokenizer, which is saved with the model."""
        if split == "train" and self.source.tokenizer is not None:
            is_decoder = not self.source.config.is_encoder_decoder
            self.stored.after_training(rows, self.settings, is_decoder).store_in(self.source.tokenizer)

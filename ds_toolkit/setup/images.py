"""Find out whether a run's rows have images, and prepare the model and the settings for images."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.schemas.image_rows import ImagesFoundError, has_images, text_only_schema, with_images
from ds_toolkit.data.survey import nonempty_files, survey_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource, processor_folder, with_processor
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.utils import notices

T = TypeVar("T")
_FREEZING, _READING = ("freeze_vision_tower", "freeze_projector"), ("image_folder", "max_pixels", "processor_kwargs")


def for_text_or_images(
    build: Callable[[ModelSource, Settings], T], model: ModelSource, settings: Settings, sources: Iterable[Source]
) -> T:
    """Call `build(model, settings)`. If any data row has an image, first prepare the model and settings for images.

    Images are detected by a quick scan of the data files, which can miss them if only a few rows have one. In that case
    `build` fails on an image while tokenising. It is then called again, with the model and settings prepared for
    images.
    """
    freezing = [name for name in _FREEZING if getattr(settings, name) is not None]
    if freezing and (not model.takes_images or model.adapter):
        why = "an adapter keeps the layers that it has" if model.adapter else "the model takes no images"
        raise UserError(f"--{freezing[0]} does nothing, since {why}. Drop it.")
    if not model.takes_images:
        _require_no_reading(settings, "the model takes no images")
        return build(model, settings)
    if not any(has_images(survey_of(file).fields) for source in sources for file in nonempty_files(source)):
        with suppress(ImagesFoundError), notices.dropped_on_error(ImagesFoundError):
            built = build(model, settings)
            _require_no_reading(settings, "no row has an image")
            return built
    return build(*with_image_defaults(model, settings))


def for_text_alone(build: Callable[[ModelSource, Settings], T], model: ModelSource, settings: Settings) -> T:
    """Call `build(model, settings)` for a model object that the user has passed in, and refuse rows with images.

    Images are refused because the toolkit cannot set up the vision tower of a model that it has not loaded itself.
    """
    remedy = "Only the commands take images, such as `ds-toolkit train`."
    if given := [name for name in (*_FREEZING, *_READING) if name in settings.given]:
        raise UserError(f"`{given[0]}` does nothing here. {remedy} Drop it.")
    try:
        return build(model, settings)
    except ImagesFoundError:
        raise UserError(f"The rows have images. {remedy}") from None


def can_be_shown_images(model: ModelSource, settings: Settings) -> bool:
    """Return whether the model can be given images in its prompts.

    The model must be a decoder-only vision-language model with a processor. Even for such a model, the result is False
    if this toolkit has fine-tuned it on text alone.
    """
    is_for_text = PromptFormat.stored_in(model).prompt_kind and not model.keeps_tower
    is_decoder = not model.config.is_encoder_decoder
    return bool(model.takes_images and is_decoder and not is_for_text and processor_folder(model, settings))


def with_image_defaults(model: ModelSource, settings: Settings) -> tuple[ModelSource, Settings]:
    """Prepare for a run with images. Return the model with its processor loaded, and the updated settings.

    The settings get the defaults for images, such as using the chat template and freezing the vision tower.
    """
    freezing = {"freeze_vision_tower": True, "freeze_projector": bool(settings.lora_rank)}
    defaults = {"apply_chat_template": True} | (freezing if settings.do_train and not model.adapter else {})
    return with_processor(model, settings), settings.with_defaults(defaults)


def _require_no_reading(settings: Settings, why: str) -> None:
    """Refuse the flags that say how to read images, in a run without images."""
    if given := [name for name in _READING if name in settings.given and getattr(settings, name)]:
        raise UserError(f"--{given[0]} does nothing, since {why}. Drop it, or check the rows with --dry_run.")


def schema_for(task: Task, split: str, fields: Fields, name: str) -> RowSchema:
    """Return the `RowSchema` that says how the task reads a data file's columns, including any image columns."""
    recognise = partial(task.encoder.recognise, source=name, split=split)
    if task.encoder.images:
        return with_images(recognise, fields, task.settings)
    return text_only_schema(recognise, fields) if task.source.takes_images else recognise(fields)

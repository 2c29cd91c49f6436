"""Load and tokenise the prompts of `generate` or `chat`, and build the `Job` that holds them as its rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.examples import Example, RowSchema, Tokens, as_prompt
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows, load_rows
from ds_toolkit.data.sources.kept_records import with_copied_records
from ds_toolkit.data.sources.readers import file_source, listed_source
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.generation.request import Request
from ds_toolkit.models.source import ModelSource, open_model
from ds_toolkit.setup.images import can_be_shown_images, for_text_or_images, schema_for, with_image_defaults
from ds_toolkit.setup.job import note_known_overflow
from ds_toolkit.setup.long_rows import note_long_prompts
from ds_toolkit.setup.resolve_settings import with_precision, with_template_date
from ds_toolkit.setup.rows import alphabet_of, note_remarks, note_skipped, reading_for
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.train.job import Job


def _prompting_task(source: ModelSource, settings: Settings, world: World, has_bare_prompts: bool) -> Task:
    """Return the task object for this model, which formats prompts as they were formatted in training.

    `has_bare_prompts` is true if the prompts were given with --prompt or from Python, and false if they are in a file.
    """
    if has_bare_prompts and PromptFormat.stored_in(source).prompt_kind == "chat":
        # Use the chat template even if the model was trained on plain rows as well as chats.
        settings = settings.with_defaults({"apply_chat_template": True})
    task = choose_task(source, with_precision(with_template_date(settings, source, world), world))
    note_known_overflow(task, world)
    return task


def prompt_job(
    request: Request,
    prompts: Source | None,
    settings: Settings,
    strategy: Strategy,
    world: World,
    is_interactive: bool = False,
) -> Job:
    """Build the `Job` for generation, which holds the model's task and the tokenised prompts.

    `is_interactive` is true for `ds-toolkit chat`. The user may add an image to any question there, so the job is set
    up for images if the model accepts images.
    """
    model, is_bare = open_model(settings), prompts is not None or request.prompt is not None
    if not model.head.generates or model.is_encoder:
        raise UserError(
            f"{settings.model_name_or_path} does not generate text. For its predictions, use `ds-toolkit evaluate "
            "--test_file FILE --do_predict`."
        )
    if prompts is None and request.input_file:
        reading = reading_for(settings, model)
        prompts = with_copied_records(file_source(request.input_file, "--input_file", reading, "test"), world)
    elif prompts is None and request.prompt is not None:
        prompts = listed_source("--prompt", [{"prompt": request.prompt}])

    def tokenised(model: ModelSource, settings: Settings) -> tuple[Task, Rows]:
        task = _prompting_task(model, settings, world, is_bare)
        if prompts is None:
            start = RowSchema("the start token", lambda _: Tokens([_start_token(task)], None))
            return task, _prompt_rows(task, listed_source("no prompt", [{}]), lambda *_: start)
        task.encoder.review(rows := _prompt_rows(task, prompts, partial(schema_for, task, "test")), "test")
        return task, rows

    if is_interactive and can_be_shown_images(model, settings):
        task, rows = tokenised(*with_image_defaults(model, settings))
    else:
        task, rows = for_text_or_images(tokenised, model, settings, [prompts] if prompts else [])
    note_skipped(rows)
    for part in rows.each_source:
        note_remarks(part, "test")
    note_long_prompts(rows, task)
    return Job(replace(task.settings, do_predict=True), strategy, world, task, None, None, rows)


def _prompt_rows(task: Task, source: Source, schema_of: Callable[[Fields, str], RowSchema]) -> Rows:
    alphabet = alphabet_of(task)

    def encode(example: Example) -> list[Row]:
        rows = [task.encoder.encode_prompt(as_prompt(example))]
        return alphabet.marked(rows, as_prompt(example)) if alphabet else rows

    return load_rows(source, schema_of, encode, lambda: (task.token_cache_key(), "prompts"))


def _start_token(task: Task) -> int:
    """Return the token to generate from when there is no prompt: the BOS token, or else the EOS token."""
    owners = (task.source.tokenizer, task.source.config)
    known = [getattr(owner, f"{name}_token_id", None) for name in ("bos", "eos") for owner in owners]
    start = next((token for token in known if isinstance(token, int)), None)
    if start is None or task.source.config.is_encoder_decoder:
        raise UserError("This model needs something to start from. Give --input_file or --prompt.")
    return start

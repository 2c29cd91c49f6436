"""From a request to a job whose rows are prompts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ds_toolkit.builders.images import can_be_shown_images, for_text_or_images, shape_for, with_image_defaults
from ds_toolkit.builders.job import note_known_overflow, with_precision
from ds_toolkit.builders.rows import note_long_prompts, note_skipped, reading_for
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.chats import turn
from ds_toolkit.data.examples import Chat, Example, Pair, Shape, Tokens, as_prompt
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.readers import file_source, listed_source
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows, load_rows
from ds_toolkit.data.shapes import recognise
from ds_toolkit.distributed.world import World
from ds_toolkit.engines.job import Job
from ds_toolkit.errors import UserError
from ds_toolkit.generation.request import Request
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource, open_model
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.prompt_format import PromptFormat


def _prompting_task(
    source: ModelSource, settings: Settings, world: World, has_bare_prompts: bool, converses: bool
) -> LanguageModelTask:
    """The model's task, which prompts it as it was trained. Bare prompts are texts that come from no file."""
    stored = PromptFormat.stored_in(source)
    if has_bare_prompts and stored.asks == "chat":
        stored = replace(stored, flags=stored.flags | {"apply_chat_template": True})
    elif (
        converses
        and not stored.asks
        and source.head is Head.CAUSAL_LM
        and getattr(source.tokenizer, "chat_template", None)
    ):
        settings = settings.with_defaults({"apply_chat_template": True})
    task = choose_task(source, with_precision(stored.applied_to(settings), world))
    assert isinstance(task, LanguageModelTask)
    note_known_overflow(task, world)
    if not source.config.is_encoder_decoder:
        # A decoder goes on from a prompt's end, which encoding would cut off.
        task.max_prompt_length = min(task.max_prompt_length, settings.max_length or task.max_prompt_length)
        task.max_length = 2**31
    return task


def encode_prompt(task: LanguageModelTask, example: Example) -> Row:
    prompt = as_prompt(example)
    if isinstance(prompt, Pair) and task.stored_format.asks == "source":
        prompt = replace(prompt, is_prompt=False)
    return task.encode(prompt)


def prompt_job(
    request: Request,
    prompts: Source | None,
    settings: Settings,
    strategy: Strategy,
    world: World,
    converses: bool = False,
) -> Job:
    """Make the job. One that `converses` takes a chat template wherever training has not decided otherwise."""
    model, is_bare = open_model(settings), prompts is not None or request.prompt is not None
    if not model.head.generates or model.is_encoder:
        raise UserError(
            f"{settings.model_name_or_path} does not generate text. For its predictions, use `ds-toolkit evaluate "
            "--test_file FILE --do_predict`."
        )
    if prompts is None and request.input_file:
        reading = reading_for(settings.with_defaults(PromptFormat.stored_in(model).flags), model)
        prompts = file_source(request.input_file, "--input_file", reading, "test")
    elif prompts is None and request.prompt is not None:
        prompts = listed_source("--prompt", [{"prompt": request.prompt}])

    def tokenised(model: ModelSource, settings: Settings) -> tuple[LanguageModelTask, Rows]:
        task = _prompting_task(model, settings, world, is_bare, converses)
        if prompts is None:
            start = Shape("the start token", lambda _: Tokens([_start_token(task)], None))
            return task, _prompt_rows(task, listed_source("no prompt", [{}]), lambda *_: start)
        task.review(rows := _prompt_rows(task, prompts, partial(shape_for, task, "test")), "test")
        return task, rows

    if converses and can_be_shown_images(model, settings):
        task, rows = tokenised(*with_image_defaults(model, settings))
    else:
        task, rows = for_text_or_images(tokenised, model, settings, [prompts] if prompts else [])
    note_skipped(rows)
    note_long_prompts(rows, task, "--max_new_tokens")
    return Job(replace(task.settings, do_predict=True), strategy, world, task, None, None, rows)


def _prompt_rows(task: LanguageModelTask, source: Source, shape_of: Callable[[Fields, str], Shape]) -> Rows:
    return load_rows(source, shape_of, lambda each: [encode_prompt(task, each)], lambda: (task.identity(), "prompts"))


def as_first_released(job: Job) -> Job:
    """The job with chats as the first release made them, so that its interrupted journals can be finished.

    It read no `system` column beside a chat, and put an instruction's system text and history into one user's turn.
    """
    task, plain = job.task, replace(job.settings, apply_chat_template=False)
    assert isinstance(task, LanguageModelTask)

    def shape_of(columns: Fields, name: str) -> Shape:
        shape = recognise(columns, plain, name, needs_targets=False)

        def build(fields: Fields) -> Example:
            example = shape.build(fields | {"system": None} if shape.is_chat else fields)
            is_wrapped = isinstance(example, Pair) and job.settings.apply_chat_template
            return Chat([turn("user", plain.source_prefix + example.source)]) if is_wrapped else example  # type: ignore[union-attr]

        return replace(shape, description=f"{shape.description}, in one turn", build=build)

    return replace(job, test=_prompt_rows(task, job.rows.source, shape_of))


def _start_token(task: LanguageModelTask) -> int:
    owners = (task.source.tokenizer, task.source.config)
    known = [getattr(owner, f"{name}_token_id", None) for name in ("bos", "eos") for owner in owners]
    start = next((token for token in known if isinstance(token, int)), None)
    if start is None or task.source.config.is_encoder_decoder:
        raise UserError("This model needs something to start from. Give --input_file or --prompt.")
    return start

"""From a request to a job whose rows are prompts."""

from dataclasses import replace
from functools import partial

from ds_toolkit.builders.job import note_long_prompts, note_skipped, with_precision
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.examples import Chat, Example, Pair, Shape, Tokens, as_prompt
from ds_toolkit.data.readers import file_source, listed_source
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.rows import Row, load_rows
from ds_toolkit.distributed.world import World
from ds_toolkit.engines.job import Job
from ds_toolkit.errors import UserError
from ds_toolkit.generation.request import Request
from ds_toolkit.models.source import open_model
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.language_model import LanguageModelTask


def prompt_source(request: Request, reading: Reading) -> Source | None:
    if request.input_file:
        return file_source(request.input_file, "--input_file", reading, "test")
    return None if request.prompt is None else listed_source("--prompt", [{"prompt": request.prompt}])


def prompt_job(request: Request, prompts: Source | None, settings: Settings, strategy: Strategy, world: World) -> Job:
    source = open_model(settings)
    if not source.head.generates or source.is_encoder:
        raise UserError(
            f"{settings.model_name_or_path} does not generate text. For its predictions, use `ds-toolkit evaluate "
            "--test_file FILE --do_predict`."
        )
    task = choose_task(source, with_precision(settings, world))
    assert isinstance(task, LanguageModelTask)
    if not source.config.is_encoder_decoder:
        # A decoder goes on from a prompt's end, which encoding would cut off.
        task.max_prompt_length = min(task.max_prompt_length, settings.max_length or task.max_prompt_length)
        task.max_length = 2**31

    def encode(example: Example) -> Row:
        prompt = as_prompt(example)
        if request.apply_chat_template and isinstance(prompt, Pair):
            prompt = Chat([{"role": "user", "content": settings.source_prefix + prompt.source}])
        return task.encode(prompt)

    if prompts is None:
        start = as_prompt(Tokens([_start_token(task)], None))
        prompts, recognise = listed_source("no prompt", [{}]), lambda _: Shape("the start token", lambda _: start)
    else:
        recognise = partial(task.recognise, source=prompts.name, split="test")
    rows = load_rows(prompts, recognise, encode, (task.identity(), "prompts", request.apply_chat_template))
    note_skipped(rows)
    note_long_prompts(rows, task, "--max_new_tokens")
    return Job(replace(task.settings, do_predict=True), strategy, world, task, None, None, rows)


def _start_token(task: LanguageModelTask) -> int:
    owners = (task.source.tokenizer, task.source.config)
    known = [getattr(owner, f"{name}_token_id", None) for name in ("bos", "eos") for owner in owners]
    start = next((token for token in known if isinstance(token, int)), None)
    if start is None or task.source.config.is_encoder_decoder:
        raise UserError("This model needs something to start from. Give --input_file or --prompt.")
    return start

"""Carry out `evaluate --server`: score a server's answers as the model's own answers would be scored."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

from ds_toolkit.checkpoints import output_folder, resume
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.report.records import write_predictions
from ds_toolkit.report.screen import Screen
from ds_toolkit.serving.client import Client, Reply, ServerError
from ds_toolkit.serving.questions import Question, questions_of
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.tasks.parts.generated import note_unfinished
from ds_toolkit.train.job import Job
from ds_toolkit.utils import words
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few

API_KEY_VARIABLE = "DS_TOOLKIT_API_KEY"


def evaluate(context: RunContext, server: str, served_model_name: str | None) -> dict[str, float]:
    """Send the validation and test rows to the server, and return the scores. No weights are loaded."""
    client, screen = _client(server), context.screen
    model_name = _model_name(client, served_model_name)
    with ExitStack() as cleanup:
        folder = resume.prepare_output_dir(context.settings, context.world, cleanup)[0].local
        screen.phase("reading the data")
        job = build_job(replace(context.settings, predict_with_generate=True), context.strategy, context.world)
        if not job.task.generates:
            raise UserError(f"--server scores generated text, and the task {job.task.name} has none. Drop --server.")
        screen.facts({"server": f"{model_name} at {client.address}"})
        scores: dict[str, float] = {}
        for split, rows in job.splits.items():
            with screen.showing_bars():
                answers = [reply.answer for reply in _replies(client, model_name, job, rows, screen)]
            note_unfinished(answers)
            job.task.predictor.note_confusions(answers, rows)
            prefix = "test" if split == "test" else "eval"
            found = job.task.score(answers, rows) | {"rows": len(rows)}
            scores |= (named := {f"{prefix}_{name}": value for name, value in found.items()})
            screen.facts({split: words.scores(named)})
            if split == "test":
                write_predictions(folder / output_folder.PREDICTIONS, rows, map(job.task.predictor.present, answers))
                screen.facts({"predictions": str(folder / output_folder.PREDICTIONS)})
        write_json(folder / output_folder.EVALUATION, scores)
    return scores


def _client(server: str) -> Client:
    try:
        parts = urlsplit(server)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.username or parts.query:
        raise UserError(
            f"--server takes an address such as http://localhost:8000/v1. Put any API key in {API_KEY_VARIABLE}."
        )
    address = server.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return Client(address, os.environ.get(API_KEY_VARIABLE, "").strip() or None)


def _model_name(client: Client, given: str | None) -> str:
    """Return the name to put in the requests: the one that is given, or that of the server's only model."""
    try:
        names = [str(model["id"]) for model in client.call("/v1/models")["data"] or []]
    except ServerError as error:
        raise UserError(f"{error} Check --server, and {API_KEY_VARIABLE} if the server needs a key.") from None
    except (LookupError, TypeError):
        raise UserError(f"{client.address} does not list its models as OpenAI's API does. Check --server.") from None
    if given is None and len(names) != 1:
        raise UserError(
            f"{client.address} has {words.counted(len(names), 'model')} ({first_few(names, 5)}). Name one with "
            "--served_model_name."
        )
    return given or names[0]


def _replies(client: Client, model_name: str, job: Job, rows: Rows, screen: Screen) -> list[Reply]:
    """Ask for each row's answer, with as many requests at a time as an evaluation batch has rows."""
    questions = list(questions_of(rows, job.settings))

    for index, question in enumerate(questions):
        if question.tools or not question.messages:
            kind = (
                "has tools, and a server returns tool calls apart from the text" if question.tools else "is a document"
            )
            raise UserError(
                f"{rows.place_of(index)} {kind}. --server scores answers in text: give questions, or drop it."
            )

    def ask(index: int, question: Question) -> Reply:
        try:
            return client.ask(question, job.task.generator.max_new_tokens, model=model_name)
        except ServerError as error:
            raise ServerError(f"{error} That was the request for {rows.place_of(index)}.") from None

    with ExitStack() as cleanup:
        pool = ThreadPoolExecutor(job.settings.per_device_eval_batch_size)
        cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        coming = pool.map(ask, range(len(questions)), questions)
        replies = [next(coming) for _ in screen.track(range(len(questions)), "asking the server")]
    lengths = rows.column("prompt_size").tolist()
    differing = [index for index, reply in enumerate(replies) if reply.prompt_length not in (None, lengths[index])]
    if differing:
        first = differing[0]
        notify(
            f"The server does not prompt the model as training did: {len(differing):,} of {len(rows):,} prompts have "
            f"another length. {rows.place_of(first)} has {replies[first].prompt_length} tokens there, and "
            f"{lengths[first]} here. Check the server's chat template and system prompt."
        )
    return replies

"""Implement `ds-toolkit chat`: a conversation in the terminal, with each answer shown as it is generated."""

import copy
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import TextStreamer

from ds_toolkit.data.examples import Chat, as_prompt
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.errors import UserError
from ds_toolkit.generation import sampling
from ds_toolkit.generation.prompts import prompt_job
from ds_toolkit.generation.request import Request
from ds_toolkit.generation.work import open_generator
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.train.job import Job
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import printable


def run(context: RunContext, request: Request) -> dict[str, Any]:
    """Run `ds-toolkit chat`: answer each line of standard input, until /exit or the end of the input."""
    if context.world.size > 1:
        raise UserError("`chat` is one process, which spreads the model over its GPUs. Start it without a launcher.")
    with ExitStack() as cleanup:
        settings = replace(context.settings, output_dir=cleanup.enter_context(tempfile.TemporaryDirectory()))
        # A dummy prompt provides the row schema, and a length with which to plan which device holds each transformer
        # block.
        job = prompt_job(
            replace(request, prompt="Hello"), None, settings, context.strategy, context.world, is_interactive=True
        )
        trainer = open_generator(context, job, cleanup)
        conversation = Conversation(job, sampling.config_for(job, request, has_prompts=True))
        if not job.rows.schema.is_chat:
            notify("This model is not prompted through a chat template, so each line is a prompt of its own.")
        if job.task.encoder.images:
            notify("/image PATH adds an image to the next question.")
        torch.manual_seed(settings.seed)
        with trainer.inferring():
            for line in _lines():
                try:
                    conversation.respond(line)
                except BadRowError as problem:
                    notify(f"That line is passed over: {problem}.")
    return {}


def _lines() -> Iterator[str]:
    """Yield the non-empty lines of standard input, until /exit or the end of the input."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        # Importing readline gives `input` line editing and a history.
        import readline  # noqa: F401

        notify("/clear starts anew, Ctrl-C stops an answer, and /exit or Ctrl-D ends.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line


class Conversation:
    """Holds the turns of a chat, and generates each answer."""

    def __init__(self, job: Job, config: Any) -> None:
        self.task, self.model, self.schema, self.config = job.task, job.loaded, job.rows.schema, config
        self.turns: list[Fields] = []
        # The paths of the images for the next question.
        self.images: list[str] = []

    def respond(self, line: str) -> None:
        if line == "/clear":
            self.turns, self.images = [], []
            return
        if line.startswith("/image "):
            if not self.task.encoder.images:
                raise BadRowError("this model takes no images, or was last trained on text alone")
            self.images.append(os.path.expanduser(line.removeprefix("/image ").strip()))
            return
        images, self.images = self.images, []
        question = self.schema.example({"prompt": line} | ({"images": images} if images else {}))
        row = self.task.encoder.encode_prompt(as_prompt(question))
        if row["prompt_size"] > self.task.generator.longest_whole_prompt or row.get("tokens_cut"):
            raise BadRowError(
                f"it has more than the {self.task.generator.longest_whole_prompt:,} tokens that the model can read"
            )
        if isinstance(question, Chat):
            row = self._encode_with_history(question)
        printer = _Printer(self.task.encoder.tokenizer)
        config, is_cut = copy.deepcopy(self.config), False
        with suppress(KeyboardInterrupt):
            # Beam search cannot stream, because the best beam is known only at the end.
            streamer = printer if self.config.num_beams == 1 else None
            (answer,) = self.task.generator.generate(self.model, [row], config, False, streamer=streamer)
            printer.on_finalized_text("" if streamer else answer.text)
            is_cut = answer.finish_reason == "length"
        print(flush=True)
        if is_cut:
            notify(f"That answer is cut off at {config.max_new_tokens} tokens. See --max_new_tokens.")
        if isinstance(question, Chat):
            self.turns += [question.messages[-1], turn("assistant", printer.text.strip())]

    def _encode_with_history(self, question: Chat) -> Row:
        """Encode a question after the earlier turns, dropping the oldest turns until the prompt fits."""
        *system, last = question.messages
        while True:
            turns = [*system, *self.turns, last]
            row = self.task.encoder.encode_prompt(Chat(turns, first_learnt=len(turns)))
            if row["prompt_size"] <= self.task.generator.max_prompt_length or not self.turns:
                return row
            del self.turns[:2]
            notify("The oldest question and its answer are forgotten, to make room.")


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        print(printable(text), end="", flush=True)

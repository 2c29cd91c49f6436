"""Compare a server with the toolkit on a run's own rows: the prompts' tokens, the stop tokens, and the answers."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers import GenerationConfig

from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.report.screen import Screen
from ds_toolkit.serving.questions import Question, questions_of
from ds_toolkit.serving.servers import Server
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.startup import open_for_inference
from ds_toolkit.tasks.parts.generated import Generated
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tokenize.answer_spans import common_length
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN
from ds_toolkit.train.job import Job

ANSWER_TOKENS = 48
# Without quantisation, a server differs from the toolkit only where rounding decides between two tokens. It fails the
# check if it differs at this share of the compared positions, and in at least this many rows.
_MOST_DISAGREEMENT, _LEAST_DIFFERING_ROWS = 0.2, 4
_SHOWN_TOKENS, _SHOWN_DIFFERENCES = 8, 3


class ExportMismatchError(ToolkitError):
    """The server would not prompt, stop or answer as the trained model does."""


class Case(NamedTuple):
    """One row: where it is in the data, the request for it, and the tokens that the toolkit makes of its prompt."""

    place: str
    question: Question
    tokens: list[int]


@dataclass(frozen=True)
class Expected:
    """What the toolkit does with some rows. A server must do the same."""

    tokenizer: Any
    cases: list[Case]
    # The rows that were left out, because their content spells a control token or they were cut.
    left_out: int
    # The tokens that end an answer. The first ends an ordinary turn.
    stop_tokens: list[int]
    answers: list[Generated]

    @classmethod
    def without_answers(cls, job: Job) -> "Expected":
        rows, encoder = job.validation, job.task.encoder
        assert rows is not None and isinstance(encoder, DecoderEncoder)
        cases, tokenizer = [], encoder.tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        for index, question in enumerate(questions_of(rows, job.settings)):
            (row,) = rows.take([index])
            texts = [question.text, *(turn["content"] for turn in question.messages)]
            if row["remark"] == LITERAL_CONTROL_TOKEN or any(token in text for token in special for text in texts):
                continue
            if not question.messages:
                cases.append(Case(rows.place_of(index), question, tokenizer(question.text)["input_ids"]))
            elif not row["tokens_cut"]:
                cases.append(Case(rows.place_of(index), question, row["input_ids"][: row["prompt_size"]]))
        if not cases:
            raise UserError(
                f"Each chosen row of {rows.source.name} is too long, or has a control token such as <|im_end|> in its "
                "text, so none can verify the export. Give other rows with --validation_file."
            )
        return cls(tokenizer, cases, len(rows) - len(cases), encoder.stop_tokens or [tokenizer.eos_token_id], [])

    def answered(self, context: RunContext, job: Job) -> "Expected":
        """Load the model, and return a copy that has the model's greedy answers."""
        config = GenerationConfig(do_sample=False, num_beams=1, repetition_penalty=1.0, no_repeat_ngram_size=0)
        answers: list[Generated] = []
        with ExitStack() as cleanup:
            # A copy of the job holds the loaded model, so that its memory is free for the server.
            trainer = open_for_inference(context, replace(job, loaded=LoadedModel()), cleanup)
            with trainer.inferring():
                # One row at a time, as the server gets them.
                for index in context.screen.track(range(len(self.cases)), "answering with the trained model"):
                    tokens, config.max_new_tokens = self.cases[index].tokens, ANSWER_TOKENS
                    row: Any = {"input_ids": tokens, "prompt_size": len(tokens)}
                    answers += job.task.generator.generate(trainer.job.loaded, [row], config, synced_gpus=False)
        return replace(self, answers=[answer._replace(text=answer.text.strip()) for answer in answers])

    @property
    def context_length(self) -> int:
        """A context length in which every prompt fits with its answer, even if the server's prompt is longer."""
        return 2 * max(len(case.tokens) for case in self.cases) + 256


def verify(server: Server, expected: Expected, screen: Screen, is_quantised: bool) -> dict[str, Any]:
    """Raise `ExportMismatchError` unless the server prompts and stops as expected. Return how far its answers agree."""
    for case in expected.cases:
        require_same_prompt(server.name, case, server.prompt_tokens(case.question), expected.tokenizer)
    for token in expected.stop_tokens[:1]:
        if not server.stops_at(token):
            raise ExportMismatchError(
                f"{server.name} does not stop at {expected.tokenizer.decode([token])}, with which the model ends its "
                "turn, so answers would run on. Make that token the tokenizer's eos_token."
            )
    answers = []
    for index in screen.track(range(len(expected.cases)), f"answering with {server.name}"):
        case = expected.cases[index]
        reply = server.ask(case.question, ANSWER_TOKENS)
        if reply.prompt_length not in (None, len(case.tokens)):
            raise ExportMismatchError(
                f"{server.name} counts {reply.prompt_length} tokens in the prompt of {case.place}, and training had "
                f"{len(case.tokens)}. The server adds or drops a token after its template."
            )
        answers.append(reply.answer)
    result = agreement(expected, answers)
    differing = result["differences"]
    if not is_quantised and len(differing) >= _LEAST_DIFFERING_ROWS and result["next_tokens"] < 1 - _MOST_DISAGREEMENT:
        first = differing[0]
        raise ExportMismatchError(
            f"{server.name} gets the right prompts, but only {result['next_tokens']:.0%} of its next tokens are the "
            f"model's. For {first['row']} it answers {first['server']!r}, and the model {first['model']!r}. llama.cpp "
            "may not compute this architecture rightly: update it, or serve the plain export."
        )
    stage = "quantised" if is_quantised else "unquantised"
    for found in differing[:_SHOWN_DIFFERENCES]:
        screen.facts(
            {"differs": f"{found['row']}: the {stage} export says {found['server']!r}, the model {found['model']!r}"}
        )
    # The result is saved with the model, which users share. So it has neither their text nor their paths.
    return result | {"differences": len(differing)}


def require_same_prompt(server_name: str, case: Case, found: list[int], tokenizer: Any) -> None:
    """Raise `ExportMismatchError` with the cause and the first difference, unless `found` are the prompt's tokens."""
    if found == case.tokens:
        return
    start, same = tokenizer.bos_token_id, common_length(found, case.tokens)
    if found == [start, *case.tokens]:
        cause = (
            "doubles the start token" if case.tokens[0] == start else "adds a start token that training did not have"
        )
    elif [start, *found] == case.tokens:
        cause = "leaves out the start token"
    elif tokenizer.decode(found) == tokenizer.decode(case.tokens):
        cause = "has another tokenizer: it cuts the same text into other tokens"
    else:
        cause = "has another chat template: it writes another prompt"

    def shown(tokens: list[int]) -> list[str]:
        return [tokenizer.decode([token]) for token in tokens[same : same + _SHOWN_TOKENS]]

    raise ExportMismatchError(
        f"{server_name} {cause}. In {case.place}, from token {same} on, it has {shown(found)}, and training had "
        f"{shown(case.tokens)}."
    )


def agreement(expected: Expected, answers: list[Generated]) -> dict[str, Any]:
    """Return the share of whole answers and of next tokens on which a server agrees with the model.

    Next tokens are compared up to each answer's first difference, after which the two continue different texts.
    """
    same_tokens, differences = 0, []
    for case, wanted, found in zip(expected.cases, expected.answers, answers, strict=True):
        own, served = (expected.tokenizer(text, add_special_tokens=False)["input_ids"] for text, _ in (wanted, found))
        same_tokens += common_length(own, served)
        if wanted.text == found.text:
            same_tokens += wanted.finish_reason == "stop"
        else:
            differences.append({"row": case.place, "model": wanted.text, "server": found.text})
    return {
        "rows": len(answers),
        "whole_answers": 1 - len(differences) / len(answers),
        "next_tokens": same_tokens / max(1, same_tokens + len(differences)),
        "differences": differences,
    }

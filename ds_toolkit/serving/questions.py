"""Turn rows into the requests that a user of a server would send."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Example, Pair, Text, as_prompt, unwrapped
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.schemas.chats import IMAGE_FILES, IS_LEARNT
from ds_toolkit.errors import UserError

# A document has no prompt, so the server is asked to continue this many of its first characters.
_OPENING_CHARACTERS = 120


@dataclass(frozen=True)
class Question:
    """The messages of a chat request. If there are none, the server is asked to continue `text`."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    text: str = ""

    def as_request(self) -> dict[str, Any]:
        if not self.messages:
            return {"prompt": self.text}
        return {"messages": self.messages} | ({"tools": self.tools} if self.tools else {})


def questions_of(rows: Rows, settings: Settings) -> Iterator[Question]:
    """Yield the request for each row.

    The system prompt and the prefix that the model was trained with are left out, because the model's saved template
    adds them. They are kept if the user gave their flags to this command.
    """
    for index, (_, example) in enumerate(rows.raw_examples()):
        if (question := _question(unwrapped(example), settings)) is None:
            raise UserError(f"{rows.place_of(index)} is token ids or has images, and a server takes text. Give text.")
        yield question


def _question(example: Example, settings: Settings) -> Question | None:
    if isinstance(example, Text):
        return Question([], text=example.text[:_OPENING_CHARACTERS].rstrip())
    prompt, prefix = as_prompt(example), settings.source_prefix
    sent_prefix = prefix if "source_prefix" in settings.given else ""
    if isinstance(prompt, Pair):
        return Question([{"role": "user", "content": sent_prefix + prompt.source}])
    if not isinstance(prompt, Chat) or any(IMAGE_FILES in turn for turn in prompt.messages):
        return None
    turns = [{key: value for key, value in turn.items() if key != IS_LEARNT} for turn in prompt.messages]
    is_default = (turns[0]["role"], turns[0]["content"]) == ("system", settings.system_prompt)
    if is_default and "system_prompt" not in settings.given:
        del turns[0]
    if turns[-1]["role"] == "user":
        turns[-1]["content"] = sent_prefix + turns[-1]["content"].removeprefix(prefix)
    return Question(turns, prompt.tools)

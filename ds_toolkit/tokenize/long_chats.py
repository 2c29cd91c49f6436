"""Finding the answers of a long chat in time that grows with its length, and not with its square.

An answer's prompt is the template's text for all turns before it. Writing that for each answer takes quadratic time.
Here each answer is written after the chat's first question and its own last two exchanges alone. What its prompt adds
to the prompt before it must then come next in the whole chat's text. The whole prompt is compared too, at answers
1, 2, 4, 8 and so on and at the last, which finds a template that looks further back.
"""

from collections.abc import Iterator
from itertools import pairwise

from ds_toolkit.data.fields import Fields
from ds_toolkit.tokenize.chat_template import Renderer


def prompt_lengths(render: Renderer, turns: list[Fields], replies: list[int], text: str) -> list[int] | None:
    """For the reply at each of these turns, the length of its prompt, if all those prompts begin the text."""
    lengths = [len(render(turns[: replies[0]], cue=True))]
    for (previous, at), before in zip(pairwise(replies), list(nearby_turns(turns, replies))[1:], strict=True):
        earlier, prompt = render(before[: previous - at], cue=True), render(before, cue=True)
        if not (prompt.startswith(earlier) and text.startswith(prompt[len(earlier) :], lengths[-1])):
            return None
        lengths.append(lengths[-1] + len(prompt) - len(earlier))
    for number in {len(replies) - 1, *(2**power - 1 for power in range(len(replies).bit_length()))}:
        if render(turns[: replies[number]], cue=True) != text[: lengths[number]]:
            return None
    return lengths


def nearby_turns(turns: list[Fields], replies: list[int]) -> Iterator[list[Fields]]:
    """For each reply, the turns that stand in for all those before it."""
    for number, at in enumerate(replies):
        yield turns[: replies[0]] + turns[replies[max(0, number - 2)] : at]

"""A chat, a tool call and a reasoning answer through every chat template that TRL ships."""

import re

import pytest

from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.tokenize.chat import ChatEncoder
from tests.support.templates import TEMPLATES, prompts, tokenizer_for, turn

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Looks outside.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
        },
    }
]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


# Each with the words that must be learnt, and those that must not.
CASES = {
    "chat": (
        Chat([turn("user", "Ask1"), turn("assistant", "Say1"), turn("user", "Ask2"), turn("assistant", "Say2")]),
        ["Say1", "Say2"],
        ["Ask1", "Ask2"],
    ),
    "tool": (
        Chat(
            [
                turn("user", "Ask1"),
                turn("assistant", "", tool_calls=[CALL]),
                turn("tool", "Rain", name="weather", tool_call_id=CALL["id"]),
                turn("assistant", "Say1"),
            ],
            TOOLS,
        ),
        ["Oslo", "Say1"],
        ["Ask1", "Rain", "Looks outside"],
    ),
    "reasoning": (
        Chat([turn("user", "Ask1"), turn("assistant", "<think>\nMull\n</think>\n\nSay1")]),
        ["Mull", "Say1"],
        ["Ask1"],
    ),
}


def answers(tokenizer, encoded):
    """Each run of learnt tokens: the text before it, its text, and its last token."""
    is_learnt = [False, *(label != IGNORED for label in encoded.labels), False]
    edges = [at for at in range(len(is_learnt) - 1) if is_learnt[at] != is_learnt[at + 1]]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        yield (
            tokenizer.decode(encoded.tokens[:start]),
            tokenizer.decode(encoded.tokens[start:end]),
            encoded.tokens[end - 1],
        )


def outcome(path, case):
    """Check the mask, or return the refusal."""
    (chat, wanted, unwanted), tokenizer = CASES[case], tokenizer_for(path)
    encoder = ChatEncoder(tokenizer, {})
    try:
        found = [answer for encoded in encoder.encode(chat) for answer in answers(tokenizer, encoded)]
    except BadRowError as refusal:
        assert re.search("cannot write (these )?tool turns|no place for the tools", str(refusal)), path.name
        return str(refusal)
    learnt, places = (
        "".join(text for _, text, _ in found),
        [at for at, each in enumerate(chat.messages) if each["role"] == "assistant"],
    )
    assert [learnt.count(word) for word in (*wanted, *unwanted)] == [1] * len(wanted) + [0] * len(unwanted), path.name
    assert len(found) == len(places), path.name
    assert {last for _, _, last in found} <= {*encoder.stop_tokens(), tokenizer.eos_token_id}, path.name
    if case == "chat":
        for (before, _, _), at in zip(found, places, strict=True):
            assert before in prompts(tokenizer, chat.messages[:at]), path.name
    return None


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_each_template_gives_the_right_mask_or_says_what_it_cannot_write(case):
    refusals = {path.name: refusal for path in TEMPLATES if (refusal := outcome(path, case))}
    print(f"{case}: {len(TEMPLATES) - len(refusals)} of {len(TEMPLATES)} masks", *refusals.items(), sep="\n")
    assert len(refusals) < len(TEMPLATES) / 2 if case == "tool" else not refusals

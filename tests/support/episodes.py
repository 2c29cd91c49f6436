"""A tiny model that has half learnt to call a tool, so that its episodes have good, failing and malformed calls."""

import random

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.support import tiny, tools

LENGTH = 56
# It drops the text beside a call once other turns follow, as templates do with reasoning.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name[0] }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role[0] }}:{% if loop.last or not m.tool_calls %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}<pad>"
    "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<s>a:",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\((?P<name>\w+) ",
            "close": ")",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<pad>", "content": "text"},
    },
}
WITH_FUNCTIONS = {"tools": f"{tools.FILE}:up", "reward_funcs": f"{tools.FILE}:turns", "max_completion_length": LENGTH}
WITH_ENVIRONMENT = {"environment_factory": f"{tools.FILE}:Counter", "reward_funcs": f"{tools.FILE}:total"}
WITH_ENVIRONMENT["max_completion_length"] = LENGTH


def tokenizer():
    found = tiny.tokenizer()
    found.chat_template, found.response_template = TEMPLATE, RESPONSE_TEMPLATE
    return found


def _lesson(draw):
    # Some prompts have the long prefix of the test of pairs.
    text = f"u<s>u:{'x' * draw.choice((0, 0, 60))}{''.join(draw.choices('abc :7', k=draw.randrange(2, 12)))}<pad><s>a:"
    for _ in range(draw.choice((0, 1, 1, 2))):
        argument = draw.choice(['{"n": 3}', '{"n": 4}', '{"n": 5}', '{"m": 1}', "{"])
        text += f"{draw.choice(['', '', 'h'])}(up {argument})<pad><s>t:{draw.randrange(10)}<pad><s>a:"
    return text + draw.choice("xyz") + "<pad>"


def save(model, folder):
    """Teach the model for a few seconds, and save it with the tokenizer."""
    draw, encode = random.Random(0), tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        rows = [torch.tensor(encode(_lesson(draw))["input_ids"]) for _ in range(6)]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        model(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config = transformers.GenerationConfig(eos_token_id=[tiny.END, tiny.PAD])
    model.save_pretrained(folder)
    encode.save_pretrained(folder)
    return folder


def assert_each_turn_had_its_context(lines):
    """Each run of labels is one turn, and follows the text that the template gives for the messages before it."""
    encode = tokenizer()
    for line in lines:
        turns, contexts = [], []
        for sequence in line["sequences"]:
            for at, label in enumerate(sequence["labels"]):
                if label != -100 and sequence["labels"][at - 1] == -100:
                    contexts.append(encode.decode(sequence["input_ids"][:at]))
                turns += [label] * (label != -100)
        asked = [at for at, message in enumerate(line["messages"]) if message["role"] == "assistant"]
        expected = [
            encode.apply_chat_template(line["messages"][:at], [tools.up], add_generation_prompt=True, tokenize=False)
            for at in asked
        ]
        assert contexts == expected and turns == line["completion_ids"], line

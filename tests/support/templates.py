"""Chat templates for tests, including all that TRL ships, and tokenizers that use them."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from jinja2 import TemplateError

from tests.support import tiny

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
assert TEMPLATES
MARKER = (
    r"<\|\w+\|>|<\uff5c[^>]+\uff5c>|<\|?(?:(?:start|end)_of_)?turn\|?>|<\|tool_response>|\[/?INST\]"
    r"|<end_of_utterance>|<SPECIAL_\d+>"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tokenizer_for(path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, tokenizer.chat_template))), special_tokens=True)
    return tokenizer


def prompts(tokenizer, turns):
    """What transformers gives the model at inference, from plain turns or from turns in parts."""
    for form in (turns, [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]):
        with suppress(TemplateError, TypeError):
            yield tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=True)


# As Qwen3's does, it keeps only the last answer's reasoning.
REASONS = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)

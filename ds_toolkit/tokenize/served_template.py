"""Builds the chat template that is saved with a model, so that other programs prompt the model as training did.

Servers and pipelines read only the chat template, and none of the toolkit's metadata. So the run's system prompt,
template variables and --source_prefix become the template's defaults. A model that was trained without a chat template
gets a template that reproduces its plain-text prompts.
"""

from typing import Any

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.chat_template import Renderer, jinja_literal

# One template, or several by name.
Template = str | dict[str, str]


def with_defaults(tokenizer: Any, system_prompt: str | None, prefix: str, variables: dict[str, Any]) -> Template:
    """Return the tokenizer's chat template with a system prompt, a prefix and variables built in as defaults.

    The new template is tested on a sample question. If it does not give the same prompt as training, raise `UserError`.
    """
    template: Template = tokenizer.chat_template
    if not (system_prompt or prefix or variables):
        return template
    trained = [*([turn("system", system_prompt)] if system_prompt else []), turn("user", prefix + "Question")]
    try:
        render = Renderer(tokenizer, variables).suited_to(trained)
        lines = [_variable(name, value) for name, value in variables.items() if name.isidentifier()]
        if prefix:
            lines.append(_prefix(prefix))
        if system_prompt:
            lines.append(_system_turn(render.message(trained[0])))
        # The final tag stops Jinja from trimming a line break at the start of the original template.
        preamble = "\n".join([*lines, "{{- '' }}"])
        default = preamble + (template["default"] if isinstance(template, dict) else template)
        render_served = Renderer(tokenizer, wants_parts=render.wants_parts, template=default)
        if render_served.prompt([turn("user", "Question")]) == render.prompt(trained):
            return {name: preamble + text for name, text in template.items()} if isinstance(template, dict) else default
        problem = "it then writes another prompt"
    except BadRowError as error:
        problem = str(error).partition(". ")[0]
    raise UserError(
        f"The system prompt, prefix and variables cannot become the chat template's defaults ({problem}), so a server "
        "would not prompt the model as training does. Write them into a template, and give that as --chat_template."
    )


def _variable(name: str, value: Any) -> str:
    return f"{{%- if {name} is not defined %}}{{%- set {name} = {jinja_literal(value)} %}}{{%- endif %}}"


def _prefix(prefix: str) -> str:
    """Return Jinja code that puts `prefix` at the start of the last user turn, after any leading image parts."""
    text, part = jinja_literal(prefix), jinja_literal([{"type": "text", "text": prefix}])
    return (
        "{%- set prefixed = namespace(turn=none, part=0) %}"
        "{%- for message in messages %}"
        "{%- if message['role'] == 'user' %}{%- set prefixed.turn = loop.index0 %}{%- endif %}"
        "{%- endfor %}"
        "{%- if prefixed.turn is not none %}"
        "{%- set asked = messages[prefixed.turn]['content'] %}"
        f"{{%- if asked is string %}}{{%- set asked = {text} + asked %}}"
        "{%- else %}"
        "{%- for part in asked %}"
        "{%- if part['type'] != 'text' and prefixed.part == loop.index0 %}{%- set prefixed.part = loop.index %}"
        "{%- endif %}{%- endfor %}"
        f"{{%- set asked = asked[:prefixed.part] + {part} + asked[prefixed.part:] %}}"
        "{%- endif %}"
        "{%- set messages = messages[:prefixed.turn] + [{'role': 'user', 'content': asked}]"
        " + messages[prefixed.turn + 1:] %}"
        "{%- endif %}"
    )


def _system_turn(message: dict[str, Any]) -> str:
    return (
        "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
        f"{{%- set messages = [{jinja_literal(message)}] + messages %}}"
        "{%- endif %}"
    )


def for_plain_prompts(tokenizer: Any, prefix: str, adds_line_break: bool) -> str:
    """Return a chat template for a model that was trained on plain text, without role markers.

    The template writes `prefix`, and then each turn's content on its own line. If `adds_line_break` is false, an answer
    follows its question on the same line instead.
    """
    adds_start = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    opening = (tokenizer.bos_token if adds_start else "") + prefix
    after_question = "\n" if adds_line_break else ""
    return (
        f"{{{{- {jinja_literal(opening)} }}}}"
        "{%- for message in messages %}{{- message['content'] }}"
        "{%- if loop.last and message['role'] == 'assistant' %}{{- eos_token }}"
        "{%- elif message['content'][-1:] | trim %}"
        f"{{{{- {jinja_literal(after_question)} if loop.last or loop.nextitem['role'] == 'assistant' else '\\n' }}}}"
        "{%- endif %}{%- endfor %}"
    )

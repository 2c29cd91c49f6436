"""Write the Modelfile that makes Ollama prompt a model as its chat template does.

Ollama does not run a model's Jinja template. It picks the most similar of its own Go templates, and so loses the system
prompt that the model was trained with. This module renders sample chats with the Jinja template, and builds a Go
template from the text that comes out around the turns.
"""

import json
import re
from typing import Any

from jinja2 import TemplateError

from ds_toolkit.errors import UserError

_MARK = "mark{}kram"
_CHAT = ("user", "assistant", "user", "assistant", "user")


def _around_turns(tokenizer: Any, roles: tuple[str, ...]) -> list[str] | None:
    """Return the text that the template writes before, between and after turns with these roles.

    Return None if the template refuses the chat, or does not write each turn once and in order.
    """
    marks = [_MARK.format(number) for number in range(len(roles))]
    turns = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return None
    pieces = re.split(f"({_MARK.format('[0-9]')})", text)
    return pieces[::2] if pieces[1::2] == marks else None


def _literal(text: str) -> str:
    """Return a Go template's action that writes `text`. Quotes are escaped, since three would end the template."""
    content = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return f'{{{{ "{content}" }}}}' if text else ""


def _by_position(before_last: str, before_earlier: str) -> str:
    """Write what stands before a question. That of the last question may differ, as with --source_prefix."""
    if before_last == before_earlier:
        return _literal(before_last)
    return f"{{{{ if $last }}}}{_literal(before_last)}{{{{ else }}}}{_literal(before_earlier)}{{{{ end }}}}"


def go_template(tokenizer: Any, start_text: str) -> str:
    """Return the tokenizer's chat template in Ollama's language. `start_text` is left out, as Ollama adds it itself."""
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"
    one, three = _around_turns(tokenizer, _CHAT[:1]), _around_turns(tokenizer, _CHAT)
    if not (one and three and one[1] == three[5] and three[1] == three[3]):
        raise UserError(
            "The model's chat template writes a turn differently by its place in the chat, which a template for Ollama "
            "cannot follow. Use --format gguf, and serve it with llama-server."
        )
    opening = _by_position(one[0].removeprefix(start_text), three[0].removeprefix(start_text))
    with_one, with_three = (_around_turns(tokenizer, ("system", *roles)) for roles in (_CHAT[:1], _CHAT))
    if with_one and with_three:
        system = (
            _literal(with_one[0].removeprefix(start_text)) + "{{ $.System }}" + _by_position(with_one[1], with_three[1])
        )
        opening = f"{{{{ if $.System }}}}{system}{{{{ else }}}}{opening}{{{{ end }}}}"
    return (
        "{{ $opened := false }}{{ range $index, $turn := .Messages }}"
        "{{ $last := eq (len (slice $.Messages $index)) 1 }}"
        '{{ if eq .Role "user" }}'
        f"{{{{ if $opened }}}}{_by_position(three[4], three[2])}{{{{ else }}}}{opening}{{{{ end }}}}"
        f"{{{{ $opened = true }}}}{{{{ .Content }}}}{_by_position(one[1], three[1])}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}{{ end }}'
    )


def modelfile(gguf_name: str, template: str, stops: list[str], generation_config: Any) -> str:
    """Return a Modelfile's text. It samples as the model's generation config says, and not with Ollama's defaults."""
    config = generation_config
    parameters = {"temperature": 0, "repeat_penalty": config.repetition_penalty or 1}
    if config.do_sample:
        # These defaults are those of transformers.
        parameters |= {"temperature": config.temperature or 1, "top_k": config.top_k or 50, "top_p": config.top_p or 1}
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters.items()), ""])

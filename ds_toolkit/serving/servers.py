"""Start llama-server or Ollama on loopback, and find out which tokens it makes of a prompt and where it stops."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ds_toolkit.distributed.launch import free_port
from ds_toolkit.serving import programs
from ds_toolkit.serving.client import Client, Reply
from ds_toolkit.serving.programs import Programs
from ds_toolkit.serving.questions import Question
from ds_toolkit.tasks.parts.generated import Generated


class Server(Protocol):
    @property
    def name(self) -> str: ...

    def prompt_tokens(self, question: Question) -> list[int]:
        """Return the tokens that the model gets for this request."""

    def stops_at(self, token: int) -> bool:
        """Return whether generation ends when the model writes this token."""

    def ask(self, question: Question, max_tokens: int) -> Reply:
        """Return the greedy answer, without a repetition penalty."""


@dataclass(frozen=True)
class LlamaServer:
    client: Client
    name = "llama-server"

    def prompt_tokens(self, question: Question) -> list[int]:
        text = (
            self.client.call("/apply-template", question.as_request())["prompt"] if question.messages else question.text
        )
        return list(
            self.client.call("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]
        )

    def stops_at(self, token: int) -> bool:
        forced = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[token, 1e4]]}
        return bool(self.client.call("/completion", forced)["stop_type"] == "eos")

    def ask(self, question: Question, max_tokens: int) -> Reply:
        if question.tools:
            # A chat request would return a tool call as parsed fields, and not as the text that the model wrote.
            question = Question([], text=self.client.call("/apply-template", question.as_request())["prompt"])
        return self.client.ask(question, max_tokens, repeat_penalty=1)


@dataclass(frozen=True)
class Ollama:
    client: Client
    tokenizer: Any
    context_length: int
    name = "Ollama"

    def _call(self, path: str, request: dict[str, Any], max_tokens: int = 1) -> Any:
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": max_tokens, "num_ctx": self.context_length}
        return self.client.call(path, {"model": "export", "stream": False, "options": options} | request)

    def prompt_tokens(self, question: Question) -> list[int]:
        text = question.text
        if question.messages:
            rendered = self._call("/api/chat", question.as_request() | {"_debug_render_only": True})
            text = rendered["_debug_info"]["rendered_template"]
        # Ollama has no endpoint that tokenises. But a completion's "context" has the tokens of the prompt and of the
        # answer. An end token between the two shows where the prompt stops.
        end = self.tokenizer.eos_token_id
        reply = self._call("/api/generate", {"prompt": text + self.tokenizer.eos_token, "template": "{{ .Prompt }}"})
        tokens: list[int] = reply["context"]
        if end not in tokens:
            return tokens
        tokens = tokens[: len(tokens) - tokens[::-1].index(end) - 1]
        # Ollama may add a start token. It leaves that out of the context, but counts it in prompt_eval_count.
        added: int = reply["prompt_eval_count"] - len(tokens) - 1
        return [self.tokenizer.bos_token_id] * added + tokens

    def stops_at(self, token: int) -> bool:
        shown = self.client.call("/api/show", {"model": "export"})
        ends = [shown["model_info"].get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot")]
        stops = [
            line.split(maxsplit=1)[1] for line in shown.get("parameters", "").splitlines() if line.startswith("stop ")
        ]
        return token in ends or f'"{self.tokenizer.decode([token])}"' in stops

    def ask(self, question: Question, max_tokens: int) -> Reply:
        if question.messages:
            reply = self._call("/api/chat", question.as_request() | {"think": False}, max_tokens)
            text = reply["message"]["content"]
        else:
            reply = self._call("/api/generate", question.as_request() | {"raw": True}, max_tokens)
            text = reply["response"]
        answer = Generated(text.strip(), "length" if reply.get("done_reason") == "length" else "stop")
        return Reply(answer, reply.get("prompt_eval_count"))


def _environment(without_prefix: str) -> dict[str, str]:
    """Return this process's environment, without the variables by which the user has configured their own server."""
    return {name: value for name, value in os.environ.items() if not name.startswith(without_prefix)}


@contextmanager
def llama_server(found: Programs, gguf: Path, context_length: int) -> Iterator[Server]:
    client = Client(f"http://127.0.0.1:{(port := free_port())}")
    command = [*found.command("llama-server"), "--model", str(gguf), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context_length), "--parallel", "1", "--jinja", "--reasoning-format", "none"]
    with programs.serving(command, client, "/health", _environment("LLAMA_")):
        yield LlamaServer(client)


@contextmanager
def ollama(found: Programs, modelfile: Path, tokenizer: Any, context_length: int) -> Iterator[Server]:
    """Run an Ollama of its own, with its own home and store, so that the user's Ollama and models stay untouched."""
    address, command = f"127.0.0.1:{free_port()}", found.command("ollama")
    client = Client(f"http://{address}")
    with tempfile.TemporaryDirectory(dir=modelfile.parent) as home:
        environment = _environment("OLLAMA_") | {"HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        with programs.serving([*command, "serve"], client, "/api/version", environment):
            programs.run([*command, "create", "export", "-f", modelfile], "Ollama refuses the model", environment)
            yield Ollama(client, tokenizer, context_length)

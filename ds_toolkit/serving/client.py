"""Talk to a server that has OpenAI's API, such as vLLM, llama-server or Ollama."""

import json
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from ds_toolkit.errors import ToolkitError, first_line, shortened
from ds_toolkit.serving.questions import Question
from ds_toolkit.tasks.parts.generated import Generated

_REQUEST_SECONDS = 600
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerError(ToolkitError):
    """A server cannot be reached, refuses a request, or sends something that its API does not allow."""


class Reply(NamedTuple):
    answer: Generated
    # How many tokens the server made of the prompt, if it says so.
    prompt_length: int | None


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would take the API key to an address that the user has not named."""

    def redirect_request(self, *_: Any) -> None:
        return None


@dataclass(frozen=True)
class Client:
    """Sends requests to the server at `address`, which does not end in /v1."""

    address: str
    api_key: str | None = None

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` as JSON, or GET if there is no body, and return the reply's JSON."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        request = Request(self.address + path, None if body is None else json.dumps(body).encode(), headers)
        proxies = ProxyHandler({} if urlsplit(self.address).hostname in _LOOPBACK else None)
        try:
            with build_opener(proxies, _NoRedirects).open(request, timeout=_REQUEST_SECONDS) as reply:
                return json.load(reply)
        except HTTPError as error:
            text = " ".join(error.read().decode(errors="replace").split())
            text = text.replace(self.api_key, "...") if self.api_key else text
            raise ServerError(f"{request.full_url} answers with the status {error.code}: {shortened(text)}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise ServerError(f"{request.full_url} cannot be reached ({cause}).") from None
        except ValueError as error:
            raise ServerError(f"{request.full_url} does not answer with JSON ({first_line(error)}).") from None

    def ask(self, question: Question, max_tokens: int, **options: Any) -> Reply:
        """Return the server's greedy answer."""
        path = "/v1/chat/completions" if question.messages else "/v1/completions"
        reply = self.call(path, question.as_request() | {"temperature": 0, "max_tokens": max_tokens} | options)
        try:
            choice = reply["choices"][0]
            text = choice["message"].get("content") or "" if question.messages else choice["text"]
            answer = Generated(text.strip(), "length" if choice["finish_reason"] == "length" else "stop")
            return Reply(answer, (reply.get("usage") or {}).get("prompt_tokens"))
        except (LookupError, TypeError, AttributeError):
            raise ServerError(f"{self.address}{path} sends no completion: {shortened(json.dumps(reply))}") from None

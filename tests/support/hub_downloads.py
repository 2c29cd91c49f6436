"""A stand-in for the Hugging Face hub on loopback, which serves one model at several commits."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from huggingface_hub import constants
from huggingface_hub.hf_api import api
from transformers.utils import hub

NAME = "team/model"


class Downloads(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def answer(self):
        path, commits = self.path.partition("?")[0], self.server.commits
        newest = list(commits)[-1]
        if "/tree/" in path:
            return self.reply(200, b"[]")
        if "/resolve/" not in path:
            return self.reply(200, json.dumps({"id": NAME, "sha": newest}).encode())
        revision, _, file = path.partition("/resolve/")[2].partition("/")
        commit = newest if revision == "main" else revision
        if file in self.server.failures:
            return self.reply(self.server.failures[file], Retry_After=0)
        if commit not in commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if not (commits[commit] / file).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(200, (commits[commit] / file).read_bytes(), X_Repo_Commit=commit)

    do_GET = do_HEAD = answer  # noqa: N815


@contextmanager
def serving(cache):
    """The server, which this process uses as its hub. Fill `commits` with folders, and `failures` with statuses."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Downloads) as server:
        server.commits, server.failures, address = {}, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        # What HF_ENDPOINT and HF_HUB_CACHE do, in a process that has imported the libraries already.
        values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        try:
            with (
                patch.multiple(constants, **values, HF_HUB_OFFLINE=False),
                patch.object(api, "endpoint", address),
                patch.object(hub, "_hf_api", None),
            ):
                yield server
        finally:
            server.shutdown()

"""A stand-in for the Hugging Face hub on loopback, with one repository and the few routes that an upload takes."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub

TOKEN, COMMIT = "hf_stand_in", "c" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def answer(self):
        path, files = self.path.partition("?")[0], self.server.files
        body, address = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.address
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            self.server.created.append(json.loads(body))
            return self.reply({"url": f"{address}/team/{json.loads(body)['name']}"})
        if "/tree/" in path:
            return self.reply(
                [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            )
        if "/resolve/" in path:
            return self.reply(files[path.rpartition("/")[2]])
        if "/preupload/" in path:
            return self.reply(
                {
                    "files": [
                        {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for each in json.loads(body)["files"]
                    ]
                }
            )
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self.reply({"commitUrl": f"{address}/team/model/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({})

    do_GET = do_HEAD = do_POST = answer  # noqa: N815


@contextmanager
def serving(files, created=None):
    """Its address. `files` are the repository's, and change with each commit. `created` gets each request for one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.address = files, f"http://127.0.0.1:{server.server_port}"
        server.created = [] if created is None else created
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.address
        server.shutdown()


def use(address):
    """What HF_ENDPOINT does, in a rank that has imported the library already."""
    constants = huggingface_hub.constants
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    constants.ENDPOINT = address

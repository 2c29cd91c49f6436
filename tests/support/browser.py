"""A headless Chromium, driven through chromedriver's WebDriver API on loopback."""

import os
import shutil
import tempfile
from contextlib import contextmanager

import pytest

from ds_toolkit.distributed.launch import free_port
from ds_toolkit.serving.client import Client
from ds_toolkit.serving.programs import serving

_OPTIONS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--window-size=1280,1900"),
)


class Page:
    def __init__(self, client, session):
        self.client, self.session = client, session

    def call(self, path, body=None):
        return self.client.call(f"/session/{self.session}/{path}", body)["value"]

    def evaluate(self, expression):
        return self.call("execute/sync", {"script": f"return {expression}", "args": []})

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)")

    def _element(self, selector):
        return next(iter(self.call("element", {"using": "css selector", "value": selector}).values()))

    def click(self, selector):
        self.call(f"element/{self._element(selector)}/click", {})

    def type(self, selector, text):
        self.call(f"element/{self._element(selector)}/value", {"text": text})


@contextmanager
def opened(path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromium-driver")
    client = Client(f"http://127.0.0.1:{(port := free_port())}")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        serving(["chromedriver", f"--port={port}"], client, "/status", os.environ),
    ):
        # Chromium's sandbox does not start for root.
        options = [*_OPTIONS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        chrome = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": options}}
        page = Page(client, client.call("/session", {"capabilities": {"alwaysMatch": chrome}})["value"]["sessionId"])
        page.call("url", {"url": path.as_uri()})
        yield page

import gc
import os
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

pytest.register_assert_rewrite("tests.support")
# The environment variables as they were before the first test.
_FIRST_ENVIRONMENT = pytest.StashKey[dict]()

# Before `datasets` is imported, here or in a rank. Tests start with a cold cache and leave the user's alone.
_DATASETS_CACHE = tempfile.TemporaryDirectory(prefix="ds_toolkit-tests-")
os.environ["HF_DATASETS_CACHE"] = _DATASETS_CACHE.name
if "PYTEST_XDIST_WORKER" in os.environ:
    # Tiny models gain nothing from threads, and two workers' threads would spin against each other.
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the `gpu` tests on the CPU, where they can")


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs. The other tests are about CPU ranks in fp32, on any machine."""
    if config.option.rehearse or not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def device(request):
    """Where a `gpu` test runs."""
    import torch

    if not (torch.cuda.is_available() or request.config.option.rehearse):
        pytest.skip("needs a GPU, and `-m gpu`")
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def pytest_unconfigure():
    _DATASETS_CACHE.cleanup()


def _is_worker(config):
    return hasattr(config, "workerinput")


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the libraries' millions of objects, during their import and afterwards."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # DeepSpeed's NVMe op takes four minutes to compile, which `make test` has no room for.
        if "nvme" in item.name and _is_slow(item):
            item.add_marker(pytest.mark.exhaustive)
    if _is_worker(config):
        # `--dist worksteal` then gives the slow tests to the first worker. The second runs the fast tests beside them,
        # which never wait for the lock on jobs of several ranks, and afterwards takes over slow tests.
        items.sort(key=_is_slow, reverse=True)


def pytest_collection_finish(session):
    from tests.support import ranks

    session.config.stash[_FIRST_ENVIRONMENT] = dict(os.environ)
    forks_ranks = any(_is_slow(item) and not item.get_closest_marker("gpu") for item in session.items)
    if forks_ranks and not session.config.option.collectonly:
        # Now, because every rank inherits the fork server's environment and working directory, which tests change.
        ranks.start_fork_server()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Wait for the test's turn, which does not count towards its timeout, and isolate a slow test's environment."""
    from tests.support import turns

    with ExitStack() as stack:
        # The `gpu` tests have the cores of a larger machine, and their caller chooses how many run at once.
        if _is_worker(item.config) and not item.get_closest_marker("gpu"):
            # xdist gives each worker a subfolder of one temporary folder.
            folder = Path(item.config.option.basetemp).parent
            stack.enter_context(turns.for_test(folder, alone=item.get_closest_marker("alone") is not None))
        if _is_slow(item):
            # The processes that this test starts must not inherit variables that an earlier test left set.
            stack.enter_context(patch.dict(os.environ, item.config.stash[_FIRST_ENVIRONMENT], clear=True))
        return (yield)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Makes a tiny model's folder, once for each kind and change of config."""
    from tests.support import encoders, speech, tiny

    @cache
    def make(kind, **changes):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "whisper":
            return speech.save(folder)
        if kind in encoders.KINDS:
            encoders.save(folder, kind, **changes)
            return folder
        model = tiny.model(kind, **changes)
        model.save_pretrained(folder)
        tiny.tokenizer(appends_end=model.config.is_encoder_decoder).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def calling_model(tmp_path_factory):
    """Makes the folder of a tiny model that calls a tool, once for each kind."""
    from tests.support import episodes, tiny

    return cache(lambda kind: episodes.save(tiny.model(kind), tmp_path_factory.mktemp(kind)))


@pytest.fixture
def job(model_folder, tmp_path):
    """The flags of the reference recipe on a tiny model, and its rows."""
    from tests.support import tiny
    from tests.support.ranks import write_lines
    from tests.support.reference import RECIPE

    def make(kind="llama", **changes):
        rows = tiny.token_rows(kind)
        values = RECIPE | {
            "model_name_or_path": model_folder(kind, **changes),
            "train_file": write_lines(tmp_path / "train.jsonl", rows),
            "output_dir": tmp_path / "out",
        }
        return values, rows

    return make


@pytest.fixture(scope="session")
def store_port(tmp_path_factory):
    from tests.support import object_store

    if not object_store.WEED.exists():
        pytest.skip("needs SeaweedFS: run `make seaweedfs`")
    with object_store.serving(tmp_path_factory.mktemp("store")) as port:
        yield port


@pytest.fixture
def bucket(store_port, monkeypatch):
    """The URL of an empty folder in a real object store. This process's environment points at that store."""
    import uuid

    from tests.support import object_store

    for name, value in object_store.environment(store_port).items():
        monkeypatch.setenv(name, value)
    return f"s3://{object_store.BUCKET}/{uuid.uuid4().hex[:8]}"

import os
import tempfile
from functools import cache

import pytest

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """DeepSpeed's NVMe op takes four minutes to compile, which `make test` has no room for."""
    for item in items:
        if "nvme" in item.name and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Makes a tiny model's folder, once for each kind and change of config."""
    from tests.support import encoders, tiny

    @cache
    def make(kind, **changes):
        folder = tmp_path_factory.mktemp(kind)
        if kind in encoders.KINDS:
            encoders.save(folder, kind, **changes)
            return folder
        model = tiny.model(kind, **changes)
        model.save_pretrained(folder)
        tiny.tokenizer(appends_end=model.config.is_encoder_decoder).save_pretrained(folder)
        return folder

    return make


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

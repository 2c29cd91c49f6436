import runpy
import sys

import pytest
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig

from tests.support.ranks import ROOT, on_ranks, shell

pytestmark = pytest.mark.slow


def run_script(name, model):
    sys.argv = [name, str(model)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.fixture
def launched(model_folder, tmp_path, monkeypatch):
    """As under a launcher, which spares the ranks their imports."""
    monkeypatch.chdir(tmp_path)
    return lambda name, kind: on_ranks(run_script, [name, model_folder(kind)], 2).succeeded().out


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in (ROOT / "examples").glob("*.py")} <= globals().keys()


def test_classify(launched):
    assert "step 8/8" in launched("classify.py", "bert")
    assert AutoConfig.from_pretrained("runs/topics").id2label == {0: "billing", 1: "login"}


def test_embed(launched):
    assert "step 4/4" in launched("embed.py", "bert")
    assert SentenceTransformer("runs/search").encode("text").shape == (32,)


def test_generate(launched):
    assert "6 outputs for 2 prompts" in launched("generate.py", "llama")


def test_recommend(tmp_path):
    """From plain Python, with classes that exist only in the script, and no `__main__` guard."""
    result = shell(sys.executable, ROOT / "examples" / "recommend.py", cwd=tmp_path).succeeded()
    assert "step 48/48" in result.out and "accuracy 1.00" in result.out and result.err == ""
    assert not list(tmp_path.iterdir())

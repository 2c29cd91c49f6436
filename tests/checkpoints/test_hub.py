"""What --push_to_hub sends, and to whom."""

import json
from pathlib import Path

import huggingface_hub
import pytest

from ds_toolkit.checkpoints.hub import Repository
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.report.card_text import data_name, public
from tests.support import hub


@pytest.fixture
def server(monkeypatch):
    """The stand-in's files, and the requests to make a repository."""
    files, created = {}, []
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
        monkeypatch.setattr(huggingface_hub.constants, name, getattr(huggingface_hub.constants, name))
    with hub.serving(files, created) as address:
        hub.use(address)
        yield files, created


def create(folder, **flags):
    return Repository.create(Settings(push_to_hub=True, hub_model_id="model", **flags), folder)


@pytest.mark.parametrize(("flag", "visibility"), [(None, "private"), (False, "public")])
def test_a_new_repository_is_private_unless_the_user_says_otherwise(flag, visibility, server, tmp_path):
    create(tmp_path, model_name_or_path=str(tmp_path), hub_private_repo=flag)
    assert server[1][0]["visibility"] == visibility


def test_an_adapter_needs_a_base_on_the_hub(server, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path)}))
    for flags in ({"model_name_or_path": str(tmp_path), "lora_rank": 2}, {"model_name_or_path": str(adapter)}):
        with pytest.raises(UserError, match=r"is not a model of the hub.*ds-toolkit export"):
            create(tmp_path, **flags)
    assert not server[1]
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "team/base"}))
    assert create(tmp_path, model_name_or_path=str(adapter)).name == "team/model"


def test_no_local_path_is_uploaded(server, tmp_path):
    labels = {"id2label": {"0": "/Arts/Music"}}
    stored = {
        "config.json": labels | {"_name_or_path": str(tmp_path), "text_config": {"_name_or_path": "./models/base"}},
        "tokenizer_config.json": {"merges_file": str(tmp_path / "merges.txt"), "bos_token": "/s"},
        "adapter_config.json": {"base_model_name_or_path": "team/base"},
        "vocab.json": {"_path": 1, "/usr": 2},
    }
    for name, content in stored.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "README.md").write_text("A card.")
    Repository("team/model", None).push(tmp_path, [*map(Path, stored)], tmp_path / "README.md", "Step 1")
    cleaned = {"config.json": labels | {"text_config": {}}, "tokenizer_config.json": {"bos_token": "/s"}}
    assert {name: json.loads(server[0][name]) for name in stored} == stored | cleaned


def test_a_card_names_no_folder():
    assert public({"offload": {"nvme_path": "/mnt/me/disk"}}) == '{"offload": {"nvme_path": "disk"}}'
    assert public(["/home/me/rewards.py:brief", "team/model"]) == "rewards.py:brief team/model"
    assert data_name("/home/me (old)/secret/rows.csv (held out)", None) == "rows.csv (held out)"
    assert data_name("team/rows (train) (held out)", "team/rows") == "team/rows (train) (held out)"

"""The model card, and --push_to_hub."""

from functools import partial

import pytest
from huggingface_hub import ModelCard

from ds_toolkit.checkpoints.output_folder import card_path, signed
from tests.support import hub, tiny
from tests.support.ranks import toolkit


def test_only_a_card_that_nobody_has_edited_is_replaced(tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text(signed("A card.\n"))
    assert card_path(tmp_path) == readme
    for text in ("", "My notes.", signed("A card.\n") + "My notes.", signed("A card.\n").replace("A", "My")):
        readme.write_text(text)
        assert card_path(tmp_path).name == "model_card.md"


@pytest.mark.slow
def test_a_run_is_pushed_with_its_card_and_no_readme_is_lost(job, tmp_path):
    values, _ = job()
    values |= {
        "push_to_hub": True,
        "hub_model_id": "model",
        "validation_split": 3,
        "run_name": "a|b`<i>\nc",
        "max_steps": 2,
    }
    output, remote = values["output_dir"], {"README.md": b"Theirs.", "adapter_config.json": b"{}", "LICENSE": b"L"}
    output.mkdir()
    (output / "README.md").write_text("Mine.")
    (output / "secret.txt").write_text("S")
    with hub.serving(remote) as address:
        push = partial(toolkit, "train", inject=partial(hub.use, address), strategy="ddp", draws=True, **values)
        push(environment={"HF_TOKEN": "hf_wrong"}).refused("Cannot push to model", "HF_TOKEN")
        assert not (output / "metrics.jsonl").exists()
        assert f"{address}/team/model/commit" in push(environment={"HF_TOKEN": hub.TOKEN}, ranks=2).succeeded().out

    assert ((output / "README.md").read_text(), remote.pop("README.md"), remote.pop("LICENSE")) == (
        "Mine.",
        b"Theirs.",
        b"L",
    )
    assert remote.keys().isdisjoint({"secret.txt", "run.json", "adapter_config.json"}) and "loss.png" in remote
    (tmp_path / "pulled").mkdir()
    for name, content in remote.items():
        assert content == (output / name).read_bytes()
        (tmp_path / "pulled" / name).write_bytes(content)
    tiny.load(tmp_path / "pulled")

    card = ModelCard(remote["model_card.md"].decode())
    assert card.data.library_name == "transformers" and str(tmp_path.parent) not in card.content
    for phrase in ("| train | `train.jsonl` | 20 |", "| `eval_loss` |", "](loss.png)", "| `` a\\|b`<i>\\nc `` |"):
        assert phrase in card.text

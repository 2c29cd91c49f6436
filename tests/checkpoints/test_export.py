"""`export` merges any adapter, and carries over how the model is prompted."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from ds_toolkit.checkpoints.output_folder import is_generated_card, signed
from ds_toolkit.cli.export import export as command
from ds_toolkit.errors import UserError
from tests.support import reference, saving, tiny
from tests.support.ranks import exhaustive, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def export(monkeypatch, tmp_path):
    monkeypatch.setattr("ds_toolkit.compat.startup.quiet_libraries", lambda is_main: None)

    def run(folder):
        command([str(folder), "--output_dir", str(tmp_path / "plain")])
        return tmp_path / "plain"

    return run


def saved_adapter(base, folder, **options):
    """An adapter from plain peft, with random values in all that it trains."""
    model = reference.with_lora(base, 2, **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn_like(parameter) / 5
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "options", "stays_tied"),
    [
        ("llama", {"trainable_token_indices": [3, 7]}, True),
        ("bart", {"trainable_token_indices": [3, 7]}, True),
        ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7]}}, False),
        ("llama", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}, False),
        exhaustive("gpt2", {"trainable_token_indices": [3, 7]}, True),
        exhaustive("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        exhaustive("llama", {"target_modules": ["embed_tokens", "lm_head"]}, False),
    ],
)
def test_an_adapter_on_tied_embeddings(kind, options, stays_tied, export, model_folder, tmp_path):
    adapted = saved_adapter(tiny.load(model_folder(kind, tie_word_embeddings=True)), tmp_path / "adapter", **options)
    merged = tiny.load(export(tmp_path / "adapter"))
    assert reference.distance(saving.logits(merged), saving.logits(adapted)) < reference.TOLERANCE
    assert merged.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize(("size", "dtype"), [(1e-1, torch.bfloat16), (1e-5, torch.float32)])
def test_a_small_change_is_not_rounded_away(size, dtype, export, model_folder, tmp_path):
    tiny.load(model_folder("llama")).bfloat16().save_pretrained(tmp_path / "base")
    adapted = reference.with_lora(tiny.load(tmp_path / "base"), 2)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = load_file(export(tmp_path / "adapter") / "model.safetensors")
    torch.testing.assert_close(merged, adapted.merge_and_unload().to(dtype).state_dict(), rtol=0, atol=0)


def test_an_adapter_whose_weights_do_not_fit_is_refused(export, model_folder, tmp_path):
    saved_adapter(tiny.load(model_folder("llama")), tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key.replace(".layers.1.", ".blocks.1."): each.clone() for key, each in load_file(path).items()}, path)
    with pytest.raises(UserError, match=r"has no values for .*layers\.1\..*lora_A"):
        export(tmp_path / "adapter")


def test_an_adapter_without_a_head_keeps_that_of_its_classifier(export, model_folder, tmp_path):
    loader = transformers.AutoModelForSequenceClassification
    loader.from_pretrained(model_folder("bert")).save_pretrained(tmp_path / "base")
    adapted = saved_adapter(loader.from_pretrained(tmp_path / "base"), tmp_path / "adapter", target_modules=["query"])
    merged = loader.from_pretrained(export(tmp_path / "adapter"))
    assert reference.distance(saving.logits(merged), saving.logits(adapted)) < reference.TOLERANCE


def test_an_export_is_prompted_as_its_adapter_and_has_a_card(export, model_folder, tmp_path):
    base, adapter = model_folder("llama"), tmp_path / "adapter"
    model = saved_adapter(tiny.load(base), adapter)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": "{{ tools }}"}
    tokenizer.init_kwargs |= {"padding_side": "left", "sp_file": str(base / "config.json")}
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(adapter)
    chat = [{"role": "user", "content": "Your question"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    stop = int(model(**prompt).logits[0, -1].argmax())
    transformers.GenerationConfig(eos_token_id=[stop, tiny.END], repetition_penalty=1.0).save_pretrained(adapter)
    (adapter / "README.md").write_text("Mine.")

    plain = export(adapter)
    found = saving.run_card(plain)
    assert found["output"][0].tolist() == [*prompt["input_ids"][0].tolist(), stop]
    assert (found["tokenizer"].chat_template, found["tokenizer"].padding_side) == (tokenizer.chat_template, "left")
    card = ModelCard.load(plain / "README.md")
    assert f"`{base.name}`, with an adapter merged in." in card.text and "| `r` | `2` |" in card.text
    assert card.data.pipeline_tag == "text-generation" and is_generated_card(plain / "README.md")
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in plain.rglob("*.*"))
    assert (adapter / "README.md").read_text() == "Mine."


@pytest.mark.parametrize(("base", "shown"), [("team/base", "team/base"), ("runs/sft", "sft")])
def test_the_card_of_a_full_run_has_its_base_data_and_scores(base, shown, export, model_folder, tmp_path):
    run = shutil.copytree(model_folder("llama"), tmp_path / "run")
    record = {"format_version": 1, "settings": {"model_name_or_path": base}, "saved_step": 1}
    record["data"] = {"train": {"source": "/home/me/rows.csv", "rows": 1200}}
    record["evaluations"] = [{"step": 1, "eval_loss": 1.5}, {"step": 2, "eval_loss": 2.5}]
    (run / "run.json").write_text(json.dumps(record))
    (run / "README.md").write_text(signed("---\nbase_model: team/base\n---\n"))
    card = ModelCard.load(export(run) / "README.md")
    assert card.data.base_model == (base if base == shown else None)
    for phrase in (f"A fine-tuned copy of `{shown}`.", "| train | `rows.csv` | 1,200 |", "| `eval_loss` | 1.5"):
        assert phrase in card.text


def test_a_readme_in_the_output_folder_stays(export, model_folder, tmp_path):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain" / "README.md").write_text("Mine.")
    with pytest.raises(UserError, match="not an empty folder"):
        export(model_folder("llama"))
    assert (tmp_path / "plain" / "README.md").read_text() == "Mine."


def test_an_embedding_model_keeps_its_prompts(export, model_folder, tmp_path):
    prompts = {"query": "query: ", "document": "passage: "}
    model = SentenceTransformer(str(model_folder("bert")), prompts=prompts, default_prompt_name="query")
    model.save(str(tmp_path / "stored"), create_model_card=False)
    found = saving.run_card(plain := export(tmp_path / "stored"))["model"]
    assert (found.prompts, found.default_prompt_name) == (prompts, "query")
    assert found.encode("a b") == pytest.approx(model.encode("a b"), abs=1e-6)
    assert "`document` is `passage: `" in (plain / "README.md").read_text()


def test_a_cross_encoder_keeps_its_settings(export, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("bert"), tmp_path / "stored")
    transformers.AutoModelForSequenceClassification.from_pretrained(model_folder("bert")).save_pretrained(folder)
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "q: "}}')
    assert read_json(export(folder) / "config_sentence_transformers.json")["prompts"] == {"query": "q: "}


def test_plain_transformers_takes_the_stop_tokens_of_an_adapters_base(model_folder, tmp_path):
    """Once this fails, the cards and the manual can drop their line about it."""
    saved_adapter(tiny.load(model_folder("llama")), tmp_path)
    transformers.GenerationConfig(eos_token_id=tiny.PAD).save_pretrained(tmp_path)
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModel):
        assert loader.from_pretrained(tmp_path).generation_config.eos_token_id == tiny.END

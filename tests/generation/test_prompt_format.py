"""A trained model is prompted as it was trained: by `generate`, `evaluate` and `chat`."""

import io
import json
import sys
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from ds_toolkit import generate
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.text import text_scores
from tests.support import fault_injection, tiny
from tests.support.ranks import read_lines, toolkit, write_lines

INTENTS = [{"words": words, "intent": intent} for words, intent in (("hi", "greet"), ("bye now", "leave"))]


def typing(*lines):
    sys.stdin = io.StringIO("".join(f"{line}\n" for line in lines))


def test_exact_match():
    assert text_scores(["a b", "a", "A", " c"], ["a b", "a b", "a", "c"], None)["exact_match"] == 50


@pytest.mark.slow
def test_an_assistant_keeps_its_prompt_its_columns_and_its_stop_token(model_folder, tmp_path):
    rows, run, base = write_lines(tmp_path / "intents.jsonl", INTENTS), tmp_path / "run", model_folder("llama")
    values = {
        "source_column": "words",
        "target_column": "intent",
        "system_prompt": "Sort.",
        "chat_template": tiny.TEMPLATE,
    }
    values |= {"lora_rank": 8, "lora_target_modules": ["embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"]}
    values |= {"max_steps": 60, "learning_rate": 0.02, "strategy": "single"}
    toolkit("train", model_name_or_path=base, train_file=rows, output_dir=run, **values).succeeded()
    assert read_lines(run / "metrics.jsonl")[-1]["mean_token_accuracy"] == 1

    scored = toolkit("evaluate", "--json", model_name_or_path=run, validation_file=rows, predict_with_generate=True)
    assert json.loads(scored.succeeded().out)["eval_exact_match"] == 100 and "--system_prompt" in scored.err
    assert toolkit("generate", model_name_or_path=run / "checkpoint-60", prompt="bye now").succeeded().out == "leave\n"
    talk = toolkit("chat", run, inject=partial(typing, "hi", "", "/clear", "bye now", "/exit", "hi")).succeeded()
    assert talk.out.endswith("\ngreet\nleave\n")

    # Without the toolkit: the checkpoint's adapter, and the merged model.
    toolkit("export", run, output_dir=tmp_path / "merged").succeeded()
    adapted = peft.PeftModel.from_pretrained(tiny.load(base), run / "checkpoint-60")
    tokenizer, turns = (
        AutoTokenizer.from_pretrained(run),
        [{"role": "system", "content": "Sort."}, {"role": "user", "content": "hi"}],
    )
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    for model, options in (
        (tiny.load(tmp_path / "merged"), {}),
        (adapted, {"generation_config": GenerationConfig.from_pretrained(run)}),
    ):
        assert tokenizer.decode(model.generate(**inputs, max_new_tokens=20, **options)[0]).endswith(
            "assistant:greet<pad>"
        )


@pytest.mark.slow
def test_an_adapter_on_tied_embeddings_is_exported_with_its_own_logits(model_folder, tmp_path):
    base = model_folder("llama", tie_word_embeddings=True)
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head", "q_proj"], init_lora_weights=False)
    with pytest.warns(UserWarning):
        model = peft.get_peft_model(tiny.load(base), config)
        model.save_pretrained(tmp_path / "adapter")
    toolkit("export", tmp_path / "adapter", output_dir=tmp_path / "merged").succeeded()
    tokens = torch.arange(3, 20)[None]
    torch.testing.assert_close(
        tiny.load(tmp_path / "merged")(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4
    )


def with_tokenizer(source, folder, **entries):
    tiny.load(source).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source, **entries).save_pretrained(folder)
    return folder


def test_a_bare_prompt_gets_the_line_break_of_training(model_folder, tmp_path):
    stored = {"flags": {"source_prefix": "Q: "}, "columns": {}, "asks": "source"}
    folder = with_tokenizer(model_folder("llama"), tmp_path, ds_toolkit_prompt_format=stored)
    plain, trained = (
        partial(generate, each, verbose=False, max_new_tokens=8) for each in (model_folder("llama"), folder)
    )
    assert trained("why")[0]["output"] == plain("Q: why\n")[0]["output"] != plain("why")[0]["output"]
    assert trained("why", source_prefix="")[0]["output"] == plain("why\n")[0]["output"]


def test_a_chat_model_from_elsewhere_is_asked_through_its_template(model_folder, tmp_path):
    folder = with_tokenizer(model_folder("llama"), tmp_path, chat_template=tiny.TEMPLATE)
    plain, chat = (partial(generate, each, verbose=False, max_new_tokens=8) for each in (model_folder("llama"), folder))
    assert chat("hi")[0]["output"] == plain("<s>user:hi<pad><s>assistant:")[0]["output"] != plain("hi")[0]["output"]
    assert chat("hi", apply_chat_template=False)[0]["output"] == plain("hi")[0]["output"]


def test_a_model_whose_files_lack_a_layer_is_refused(model_folder, tmp_path):
    weights = with_tokenizer(model_folder("llama"), tmp_path) / "model.safetensors"
    kept = {name: tensor for name, tensor in load_file(weights).items() if "1.mlp.up_proj" not in name}
    save_file(kept, weights, {"format": "pt"})
    with pytest.raises(UserError, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        generate(tmp_path, "hi", verbose=False)


@pytest.mark.slow
def test_a_conversation_forgets_its_oldest_turns_when_they_no_longer_fit(model_folder, tmp_path):
    folder = with_tokenizer(model_folder("llama"), tmp_path, chat_template=tiny.TEMPLATE)
    lines = partial(typing, "a", "x" * 99, *"bcd")
    out = toolkit("chat", folder, max_new_tokens=4, max_length=80, inject=lines).succeeded().out
    assert out.count("passed over: it has more than the 80 tokens") == 1
    # An exchange has about 24 tokens, so the first two fit before a question and three do not.
    assert out.count("are forgotten") == 1 and out.count("is cut off at 4 tokens") == 4
    spread = partial(fault_injection.cpus_for_gpus, 2, lines)
    assert toolkit("chat", folder, max_new_tokens=4, max_length=80, strategy="mp", inject=spread).succeeded().out == out

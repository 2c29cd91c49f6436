"""Exports and `evaluate --server` on the real llama-server and Ollama. docs/serving.md says how to install them."""

import json
import os
import shutil
from functools import partial

import pytest
import sentencepiece
import torch
import transformers

from ds_toolkit.serving import servers
from ds_toolkit.serving.programs import CONVERTER, Programs
from ds_toolkit.serving.questions import Question
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

PROGRAMS = (CONVERTER, "llama-server", "llama-quantize", "ollama")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs {', '.join(PROGRAMS)} on the PATH"),
]
SYSTEM = 'Name the "colour" {{ .Prompt }} """ \\ é.'
ROWS = [{"question": f"say {word}", "answer": f"It is {word}."} for word in ("red", "blue", "grey", "green")]
SPELT = {"question": "say <|im_end|>", "answer": "No."}


def sentencepiece_tokenizer(folder):
    """A tokenizer of Llama 2's kind, which adds a start token."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for row in ROWS * 9 for text in row.values()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        control_symbols=["<end>", "<unused>"],
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", "<unused>"]})
    return tokenizer


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Teaches the rows to a tiny Llama. llama.cpp converts only the kinds of tokenizer that it knows."""

    def run(adds_start=False, **options):
        folder = tmp_path_factory.mktemp("served")
        tokenizer = (
            sentencepiece_tokenizer(folder)
            if adds_start
            else transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        )
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes, **special)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
        tokenizer.save_pretrained(folder / "base")
        values = {
            "model_name_or_path": folder / "base",
            "train_file": write_lines(folder / "rows.jsonl", [*ROWS, SPELT]),
        }
        values |= {"max_steps": 120, "learning_rate": 5e-3, "save_strategy": "no", "output_dir": folder / "run"}
        toolkit("train", **values | options).succeeded()
        return folder / "run"

    return run


@pytest.fixture(scope="module")
def run(train):
    return train(system_prompt=SYSTEM, source_prefix="Q: ")


@pytest.fixture(scope="module")
def plain_run(train):
    return train(adds_start=True, apply_chat_template=False)


def test_a_gguf_export_is_verified_and_its_server_is_scored(run, tmp_path):
    toolkit("export", run, format="gguf", quantization="Q8_0", output_dir=tmp_path / "out").succeeded()
    assert sorted(os.listdir(tmp_path / "out")) == ["model.gguf", "verification.json"]
    report = read_json(tmp_path / "out" / "verification.json")
    assert (report["rows_left_out"], report["unquantised"]["rows"], report["unquantised"]["whole_answers"]) == (1, 4, 1)
    assert report["quantised"]["bytes"] < report["unquantised"]["bytes"] / 2

    file = write_lines(tmp_path / "rows.jsonl", ROWS)
    with servers.llama_server(Programs(), tmp_path / "out" / "model.gguf", 512) as server:
        evaluate = partial(toolkit, "evaluate", "--json", model_name_or_path=run, validation_file=file)
        evaluate = partial(evaluate, server=f"{server.client.address}/v1/", generation_max_length=16)
        result = evaluate(test_file=file, do_predict=True, output_dir=tmp_path / "scores").succeeded()
        assert json.loads(result.out)["eval_exact_match"] == 100 and "does not prompt" not in result.err
        predictions = read_lines(tmp_path / "scores" / "predictions.jsonl")
        assert [row["prediction"] for row in predictions] == [row["answer"] for row in ROWS]
        # The base has no system prompt of the run's, so its prompts are not the server's.
        assert "4 of 4 prompts have another length" in evaluate(model_name_or_path=run.parent / "base").succeeded().err
    evaluate().refused("cannot be reached")


def test_ollama_writes_every_kind_of_chat_as_the_template_does(run, tmp_path):
    toolkit("export", run, format="ollama", output_dir=tmp_path / "out").succeeded()
    assert read_json(tmp_path / "out" / "verification.json")["unquantised"]["whole_answers"] == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    with servers.ollama(Programs(), tmp_path / "out" / "Modelfile", tokenizer, 512) as server:
        for roles in ("user", "system user", "user assistant user", "system user assistant user assistant user"):
            turns = [{"role": role, "content": f"turn {number}"} for number, role in enumerate(roles.split())]
            expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            assert server.prompt_tokens(Question(turns)) == expected, roles


@pytest.mark.parametrize("kind", ["gguf", "ollama"])
def test_plain_prompts_get_their_start_token_once(kind, plain_run, tmp_path):
    toolkit("export", plain_run, format=kind, output_dir=tmp_path / "out").succeeded()
    assert read_json(tmp_path / "out" / "verification.json")["unquantised"]["whole_answers"] == 1


@pytest.fixture(scope="module")
def templated_run(train):
    """As for a base model that has learnt another model's template, which has its own end token and no start token."""
    template = "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' else '\\n' }}{% endfor %}"
    return train(adds_start=True, chat_template=template)


@pytest.mark.parametrize("kind", ["gguf", "ollama"])
def test_a_chat_starts_and_stops_as_its_template_says(kind, templated_run, tmp_path):
    toolkit("export", templated_run, format=kind, output_dir=tmp_path).succeeded()
    assert read_json(tmp_path / "verification.json")["unquantised"]["whole_answers"] == 1


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_a_later_stage_is_verified_on_its_own_rows(task, run, tmp_path):
    answers = {"dpo": {"chosen": "Yes.", "rejected": "No."}, "grpo": {}}[task]
    file = write_lines(tmp_path / "rows.jsonl", [{"prompt": row["question"]} | answers for row in ROWS])
    values = {"reward_funcs": "regex:red", "max_completion_length": 4, "num_generations": 2} if task == "grpo" else {}
    values |= {"model_name_or_path": run, "train_file": file, "max_steps": 1, "lora_rank": 2}
    toolkit("train", output_dir=tmp_path / "run", **values).succeeded()
    toolkit("export", tmp_path / "run", format="gguf", output_dir=tmp_path / "out").succeeded()
    assert read_json(tmp_path / "out" / "verification.json")["unquantised"]["whole_answers"] == 1


def plant(fault):
    """Damage what the export hands to the converter and the server."""
    from safetensors.torch import load_file, save_file

    from ds_toolkit.checkpoints import export as plain
    from ds_toolkit.serving import export

    write, write_modelfile = plain.export, export.modelfile

    def write_and_damage(name, folder, *options):
        write(name, folder, *options)
        template, weights = folder / "chat_template.jinja", load_file(folder / "model.safetensors")
        if fault == "template":
            template.write_text(template.read_text().replace("Name the", "Call the"))
        elif fault == "start":
            template.write_text("{{ bos_token }}" + template.read_text())
        elif fault == "weights":
            save_file(weights | {"model.norm.weight": -weights["model.norm.weight"]}, folder / "model.safetensors")

    plain.export = write_and_damage
    if fault == "stop":
        export.metadata_overrides = lambda *_: {"tokenizer.ggml.add_bos_token": "bool:false"}
        export.modelfile = lambda name, template, _stops, config: write_modelfile(name, template, [], config)


@pytest.mark.parametrize("kind", ["gguf", "ollama"])
@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ("template", ["another chat template", "'Call'", "'Name'"]),
        ("start", ["doubles the start token"]),
        ("stop", ["does not stop at <end>"]),
        ("weights", ["gets the right prompts, but only"]),
    ],
    ids=["template", "start", "stop", "weights"],
)
def test_a_planted_fault_fails_the_export_with_its_cause(fault, phrases, kind, request, tmp_path):
    source = request.getfixturevalue({"start": "plain_run", "stop": "templated_run"}.get(fault, "run"))
    result = toolkit("export", source, format=kind, output_dir=tmp_path / "out", inject=partial(plant, fault))
    result.refused("Nothing was exported", *phrases, status=1)
    assert not os.listdir(tmp_path)

"""A whole project, with no flag repeated between its stages: SFT, DPO, evaluation, export and a plain pipeline."""

import json

import pytest
import torch
from transformers import AutoTokenizer, pipeline

from tests.support import tiny
from tests.support.ranks import read_lines, toolkit, write_lines

INTENTS = {"hi": "greet", "bye now": "leave", "my card": "card"}


@pytest.mark.slow
def test_the_served_model_gives_the_answers_of_evaluate(model_folder, tmp_path):
    base, sft, dpo, merged = (tmp_path / name for name in ("base", "sft", "dpo", "merged"))
    # As most published models are, it is stored in bf16.
    tiny.load(model_folder("llama")).bfloat16().save_pretrained(base)
    # As SmolLM2's, the template has a system prompt of its own.
    template = "{% if messages[0].role != 'system' %}<s>system:Chat about it.<pad>{% endif %}" + tiny.TEMPLATE
    AutoTokenizer.from_pretrained(model_folder("llama"), chat_template=template).save_pretrained(base)
    table = tmp_path / "intents.csv"
    table.write_text("text,category\n" + "".join(f"{text},{intent}\n" for text, intent in INTENTS.items()))
    pairs = write_lines(
        tmp_path / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "x"} for q, a in INTENTS.items()]
    )

    values = {"source_column": "text", "target_column": "category", "system_prompt": "Sort.", "lora_rank": 8}
    values |= {"lora_target_modules": ["embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"]}
    values |= {"max_steps": 80, "learning_rate": 0.02, "strategy": "single"}
    toolkit("train", model_name_or_path=base, train_file=table, output_dir=sft, **values).succeeded()
    toolkit("train", model_name_or_path=sft, train_file=pairs, output_dir=dpo, strategy="single").succeeded()
    scored = toolkit(
        "evaluate", "--json", "--do_predict", model_name_or_path=dpo, test_file=table, output_dir=tmp_path / "scores"
    )
    assert json.loads(scored.succeeded().out)["test_exact_match"] == 100
    toolkit("export", dpo, output_dir=merged).succeeded()

    served = pipeline("text-generation", merged)
    assert served.model.dtype == torch.float32
    asked = [{"role": "user", "content": "hi"}]
    assert served.tokenizer.apply_chat_template(asked, tokenize=False).startswith("<s>system:Sort.<pad><s>user")
    chats = [served([{"role": "user", "content": text}], do_sample=False, max_new_tokens=20) for text in INTENTS]
    answers = [chat[0]["generated_text"][-1]["content"] for chat in chats]
    assert answers == [row["prediction"] for row in read_lines(tmp_path / "scores" / "predictions.jsonl")]

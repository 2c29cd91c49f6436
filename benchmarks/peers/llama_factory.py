"""Training a workload with LLaMA-Factory. It needs older libraries, so each rank goes on in its environment."""

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import datasets
import torch
import transformers
from peers.arms import Arm, peer_recipe
from peers.epochs import WARM_UP_TOKENS, Epochs
from peers.workloads import Row, Workload

from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch

_ROOT = Path(__file__).parents[2]
_LIBRARIES = ("llamafactory", "torch", "deepspeed", "transformers", "accelerate", "trl")


def measure(name: str, workload: Workload, rows: list[Row], counts_tensors: bool, environment: Path) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp())
    # It loads weights in the file's precision, which would leave an fp32 workload's DPO reference in bf16.
    dtype = torch.bfloat16 if workload.is_bf16 else torch.float32
    transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(workload.model).save_pretrained(folder)
    (folder / "arm").write_bytes(pickle.dumps((Arm.named(name), workload, rows, counts_tensors)))
    variables = os.environ | {"PYTHONPATH": f"{_ROOT}:{_ROOT / 'benchmarks'}"}
    subprocess.run([environment / "bin" / "python", "-m", "peers.llama_factory", folder], env=variables, check=True)
    return json.loads((folder / "figures").read_text())


class _Epochs(Epochs):
    """Reaches the collator through the loader, and ends the process before LLaMA-Factory saves the model."""

    def __init__(self, *arguments: Any, tokens: int, result: Path) -> None:
        super().__init__(*arguments)
        self.tokens, self.result = tokens, result

    def on_train_begin(self, *_: Any, train_dataloader: Any, **__: Any) -> None:
        loader = train_dataloader.base_dataloader
        loader.collate_fn = self.shortening(loader.collate_fn, _start)

    def on_train_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        facts = {"steps": state.global_step}
        facts["versions"] = {name: version(name) for name in _LIBRARIES}
        self.result.write_text(json.dumps(self.figures(self.tokens) | facts))
        launch.exit_process(0)


def _start(row: Row) -> Row:
    """The row's first tokens, all of them learnt. A pack ends in padding."""
    cut = {key: value[:WARM_UP_TOKENS] if isinstance(value, list) else value for key, value in row.items()}
    return cut | {key: cut[key.replace("labels", "input_ids")] for key in cut if key.endswith("labels")}


def _pair(row: Row) -> Row:
    prompt, columns = row["prompt_ids"], dict.fromkeys(("images", "videos", "audios"))
    for side in ("chosen", "rejected"):
        tokens, labels = prompt + row[f"{side}_ids"], [-100] * len(prompt) + row[f"{side}_ids"]
        columns |= {f"{side}_input_ids": tokens, f"{side}_labels": labels, f"{side}_attention_mask": [1] * len(tokens)}
    return columns


def _packs(rows: list[Row], workload: Workload, tokenizer: Any) -> datasets.Dataset:
    """Its own `neat_packing` of the rows' tokens."""
    from llamafactory.data.processor import PackedSupervisedDatasetProcessor

    class OnTokens(PackedSupervisedDatasetProcessor):
        def _encode_data_example(self, prompt: list[Row], **_: Any) -> tuple[list[int], list[int]]:
            return prompt[0]["input_ids"], prompt[0]["labels"]

    # A pack is one token longer than the cutoff, and a multiple of 8. The longest row must fit.
    packer = OnTokens(None, tokenizer, None, SimpleNamespace(cutoff_len=workload.max_length + 7, neat_packing=True))
    columns = dict.fromkeys(("_response", "_system", "_tools"), [[None]] * len(rows))
    columns |= dict.fromkeys(("_images", "_videos", "_audios"), [None] * len(rows))
    return datasets.Dataset.from_dict(packer.preprocess_dataset(columns | {"_prompt": [[row] for row in rows]}))


def _table(arm: Arm, workload: Workload, rows: list[Row], model: Path) -> datasets.Dataset:
    if workload.has_pairs:
        pairs = [*map(_pair, rows)]
        lengths = [max(len(row["chosen_input_ids"]), len(row["rejected_input_ids"])) for row in pairs]
        return datasets.Dataset.from_list(pairs).add_column("length", lengths)
    if "pack" in arm.options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return _packs(rows, workload, tokenizer)
    return datasets.Dataset.from_list([row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows])


def _train(folder: Path) -> None:
    arm, workload, rows, counts_tensors = pickle.loads((folder / "arm").read_bytes())
    # It imports this for rows of audio alone, and its wheels load only beside a torch for CUDA.
    sys.modules["torchaudio"] = ModuleType("torchaudio")
    from llamafactory.train.tuner import run_exp

    world = launch.join_world(Settings(), PRESETS[arm.strategy])
    table = _table(arm, workload, rows, folder)
    table.save_to_disk(folder / "rows")
    # Packs are not rows, so an epoch keeps its count of steps.
    per_step = len(table) * workload.global_batch / len(rows)
    recipe = peer_recipe(arm, workload, world)
    recomputes = recipe.pop("activation_checkpointing")
    recipe |= {
        "model_name_or_path": str(folder),
        "stage": "dpo" if workload.has_pairs else "sft",
        "do_train": True,
        "finetuning_type": "lora" if workload.lora_rank else "full",
        "template": "empty",
        "dataset": "unused",
        "tokenized_path": str(folder / "rows"),
        "neat_packing": "pack" in arm.options,
        "disable_gradient_checkpointing": not recomputes,
        "gradient_accumulation_steps": math.ceil(per_step / arm.micro_batch / world.size),
        "train_sampling_strategy": arm.order,
        "ddp_find_unused_parameters": False,
    }
    if rank := workload.lora_rank:
        recipe |= {"lora_rank": rank, "lora_alpha": 2 * rank, "lora_target": "all"}
    if workload.is_4bit:
        recipe["quantization_bit"] = 4
    run_exp(
        recipe, [_Epochs(world, arm, workload, counts_tensors, tokens=workload.tokens(rows), result=folder / "figures")]
    )


if __name__ == "__main__":
    _train(Path(sys.argv[1]))

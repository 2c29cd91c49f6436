"""The stock Trainer with the usual ZeRO-3 file, as people run it today. `against_stock.py` launches it."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from workload import EPOCHS, GLOBAL_BATCH, LEARNING_RATE, MICRO_BATCH, MODEL

USUAL_ZERO3 = {
    "zero_optimization": {"stage": 3, "overlap_comm": True, "contiguous_gradients": True}
    | dict.fromkeys(
        ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
    ),
    **dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        "auto",
    ),
}


class LastEpochTimer(transformers.TrainerCallback):
    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started


def main(rows_file: str, result_file: str) -> None:
    import deepspeed

    deepspeed.init_distributed()
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    timer = LastEpochTimer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            deepspeed=USUAL_ZERO3,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=GLOBAL_BATCH // MICRO_BATCH // int(os.environ["WORLD_SIZE"]),
            num_train_epochs=EPOCHS,
            learning_rate=LEARNING_RATE,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, arguments, collator, rows, callbacks=[timer]).train()
    if arguments.process_index == 0:
        result = {
            "tokens_per_second": sum(len(row["input_ids"]) for row in rows) / timer.seconds,
            "peak_resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[-2:])

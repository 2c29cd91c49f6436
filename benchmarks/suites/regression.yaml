# `make regression`: tiny models on two CPU ranks, for bytes, collectives, padding and agreement.
use_cpu: true
devices: [2]
strategies: [ddp, zero1, zero2, zero3, pipeline]
global_batch_size: 16
per_device_train_batch_size: 4
max_length: 64
repeats: 1
steps: 1
eval_rows: 0
max_batch_size: 0
workloads:
  decoder:
    config_name: models/llama-tiny.json
  encoder-decoder:
    config_name: models/t5-tiny.json
    max_target_length: 16

# The default without GPUs. It needs no network.
memory_limit: 192MB
global_batch_size: 24
per_device_train_batch_size: 4
steps: 3
eval_rows: 4
generation_max_length: 8
workloads:
  decoder:
    config_name: models/llama-5m.json
    max_length: 128
  encoder-decoder:
    config_name: models/t5-5m.json
    max_length: 96
    max_target_length: 32

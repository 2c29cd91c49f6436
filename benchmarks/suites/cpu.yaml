# The default without GPUs. It needs no network.
strategies: [single, mp, ddp, zero1, zero2, zero3, zero2-offload, pipeline]
global_batch_size: 24
per_device_train_batch_size: 4
steps: 3
eval_rows: 4
generation_max_length: 8
workloads:
  decoder:
    config_name: models/llama-5m.json
    max_length: 128
    memory_limit: 192MB
  encoder-decoder:
    config_name: models/t5-5m.json
    max_length: 96
    max_target_length: 32
    memory_limit: 128MB

# `make gpu-check`: few cells, since each is a launch of about half a minute.
strategies: [dataparallel, mp, ddp, zero2, zero3, pipeline]
global_batch_size: 32
per_device_train_batch_size: 4
repeats: 1
max_batch_size: 0
timeout: 120
workloads:
  decoder:
    config_name: models/llama-350m.json
    max_length: 512

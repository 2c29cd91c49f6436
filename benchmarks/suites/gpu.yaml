# The default with GPUs, sized for cards of 16 GB. It needs no network.
global_batch_size: 128
per_device_train_batch_size: 4
steps: 6
eval_rows: 32
generation_max_length: 32
workloads:
  decoder:
    config_name: models/llama-350m.json
    max_length: 1024
  encoder-decoder:
    config_name: models/t5-220m.json
    max_length: 512
    max_target_length: 128

"""Imported once by a fork server, so that a CPU rank starts in milliseconds instead of twenty seconds."""

import os

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
# The command sets this too, but torch reads it on import.
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"

import functools
import gc
import importlib

import cpuinfo
import deepspeed
import transformers

for module in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "ds_toolkit.bench.trial",
    "ds_toolkit.cli.main",
    "ds_toolkit.planner.answer",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "rouge_score.rouge_scorer",
):
    importlib.import_module(module)
# Each of these starts programs that take a second to say the same again.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
assert deepspeed.ops.__compatible_ops__
for name in ("GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration", "BartForConditionalGeneration"):
    getattr(transformers, name)
gc.freeze()

"""Import and warm up the libraries in the multiprocessing fork server from which CPU ranks are forked.

A forked rank inherits the imported modules, and so starts in milliseconds.
"""

import os

from ds_toolkit.utils import torch_environment

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
torch_environment.set_defaults()

import gc
import importlib.util
import io

import transformers
from matplotlib.figure import Figure
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ds_toolkit.compat.deepspeed.native_ops import cache_hardware_probes

for module in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "ds_toolkit.bench.trial",
    "ds_toolkit.cli.main",
    "ds_toolkit.plan",
    "ds_toolkit.run",
    *(["rouge_score.rouge_scorer"] if importlib.util.find_spec("rouge_score") else []),
):
    importlib.import_module(module)
cache_hardware_probes()
for name in ("GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration", "BartForConditionalGeneration"):
    getattr(transformers, name)
# On first use, transformers builds its table of checkpoint conversions and matplotlib loads its fonts.
get_checkpoint_conversion_mapping("llama")
figure = Figure(layout="constrained")
figure.subplots()
figure.savefig(io.BytesIO())
# A forked rank's garbage collector then skips these objects, so that their memory pages stay shared.
gc.freeze()

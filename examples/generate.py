"""Sample distinct continuations of each prompt on two devices.

python examples/generate.py [MODEL]
"""

import sys

import ds_toolkit

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
prompts = ["A good unit test", "The best thing about winter"]
for row in ds_toolkit.generate(name, prompts, devices=2, num_samples=3, unique=True, top_p=0.9, max_new_tokens=20):
    print(repr(row["prompt"] + row["output"]))

"""Train sentence embeddings with in-batch negatives on two devices. The texts are model-written.

python examples/embed.py [MODEL]
"""

import sys

from sentence_transformers import SentenceTransformer

import ds_toolkit

name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
pairs = [
    {"query": "out of memory", "positive": "Shard the optimizer, or recompute activations."},
    {"query": "slow on two cards", "positive": "Use larger micro-batches, so that less time goes to talking."},
    {"query": "the job was killed", "positive": "Resume from the latest checkpoint."},
    {"query": "the loss is not a number", "positive": "Lower the learning rate, and avoid half precision."},
]

encoder = SentenceTransformer(name)
with ds_toolkit.Model(encoder, devices=2, strategy="zero2") as model:
    model.fit(pairs, epochs=4, batch_size=4)
    model.save("runs/search")
# The caller's own object has the new weights.
print(encoder.similarity(encoder.encode("out of memory"), encoder.encode([pair["positive"] for pair in pairs])))

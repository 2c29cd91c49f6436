"""Teach a small model to get sums right, by a built-in reward and one of our own: python examples/grpo.py [MODEL]"""

import random
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_toolkit import Model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}? Answer with the number only."}], "answer": a + b}
    for a, b in random.Random(0).sample([(a, b) for a in range(1, 15) for b in range(1, 15)], 192)
]
TRAIN, HELD_OUT = SUMS[:160], SUMS[160:]
SAMPLING = {"num_generations": 8, "max_completion_length": 12}
PROMPTS_A_STEP, LEARNING_RATE = 8, 1e-5


def brevity(completion_ids, **_):
    return [1 / len(tokens) for tokens in completion_ids]


REWARDS = ["final_number", brevity]

if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else MODEL
    network, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with Model(network, tokenizer=tokenizer, reward_funcs=REWARDS, devices=2, **SAMPLING) as model:
        before = model.evaluate(HELD_OUT)
        model.fit(TRAIN, batch_size=PROMPTS_A_STEP, learning_rate=LEARNING_RATE)
        after = model.evaluate(HELD_OUT)
    for score in ("reward", "rewards/final_number/mean", "completions/mean_length"):
        print(f"held-out {score}: {before[score]:.3f} -> {after[score]:.3f}")

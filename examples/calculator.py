"""Teach a small model to solve word problems with a calculator: python examples/calculator.py [--seeds 0 1] [--bf16]

A short supervised start shows the model how to call the tool. GRPO then rewards only the right final number, so the
model has to find out by itself which calculation each story asks for.
"""

import argparse
import operator
import random
import tempfile

from transformers.utils import get_json_schema

from ds_toolkit import Model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's own chat template has no tools. This one writes calls as Qwen does, which the toolkit and servers parse.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}: {{ tool.function.description }}{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# These leave the operation open, and their lessons take one at random. A model that is too sure of its choice after the
# supervised start would never try another, and GRPO could not teach it anything.
QUESTIONS = (
    "Calculate something with {a} and {b}.",
    "Tom wrote {a} on a card, and Ann wrote {b} on hers. What can you make of that?",
    "One street has {a} houses, and another has {b}. How many could that give?",
    "{b} people walked for {a} minutes. Which number comes out?",
)
STORIES = {
    "A shop sold {a} apples on Monday and {b} on Tuesday. How many did it sell in all?": "+",
    "A library has {a} books and buys {b} more. How many does it have now?": "+",
    "A tank holds {a} litres, and {b} litres leak out. How many are left?": "-",
    "Mia has {a} coins and spends {b} of them. How many does she keep?": "-",
    "There are {a} boxes with {b} pens in each. How many pens are there?": "*",
    "A ticket costs {b} dollars. How much do {a} tickets cost?": "*",
}
LESSONS, STEPS, PROMPTS_A_STEP, HELD_OUT = 96, 24, 6, 96


def calculator(expression: str) -> int:
    """Computes a + b, a - b or a * b.

    Args:
        expression: Two whole numbers with an operator between them, such as "12 * 34".
    """
    first, sign, second = expression.split()
    return OPERATIONS[sign](int(first), int(second))


def lesson(a, b, sign, question):
    expression = f"{a} {sign} {b}"
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question.format(a=a, b=b)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(calculator(expression))},
        {"role": "assistant", "content": f"{calculator(expression)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def problem(a, b, story):
    return {"prompt": story.format(a=a, b=b), "answer": OPERATIONS[STORIES[story]](a, b)}


def run(seed, bf16):
    draw = random.Random(seed)
    # No pair of numbers occurs twice.
    numbers = iter(draw.sample([(a, b) for a in range(100, 1000) for b in range(11, 100)], 1000))
    lessons = [lesson(*next(numbers), draw.choice([*OPERATIONS]), draw.choice(QUESTIONS)) for _ in range(LESSONS)]
    train, held_out = (
        [problem(*next(numbers), draw.choice([*STORIES])) for _ in range(count)]
        for count in (STEPS * PROMPTS_A_STEP, HELD_OUT)
    )
    common = {"devices": 2, "seed": seed, "bf16": bf16}
    with tempfile.TemporaryDirectory() as folder:
        with Model(MODEL, chat_template=TEMPLATE, **common) as model:
            model.fit(lessons, batch_size=8, learning_rate=2e-4)
            model.save(folder)
        episodes = {"tools": [calculator], "max_tool_calling_iterations": 1, "max_completion_length": 80}
        episodes |= {"num_generations": 4, "num_generations_eval": 1, "logging_steps": 4}
        with Model(folder, reward_funcs="final_number", **episodes, **common) as model:
            before = model.evaluate(held_out)
            model.fit(train, batch_size=PROMPTS_A_STEP, learning_rate=5e-5)
            after = model.evaluate(held_out)
    return before["reward"], after["reward"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--bf16", action="store_true", default=None, help="also on a CPU; a recent GPU uses it anyway")
    flags = parser.parse_args()
    accuracies = {seed: run(seed, flags.bf16) for seed in flags.seeds}
    for seed, (before, after) in accuracies.items():
        print(f"seed {seed}: held-out accuracy {before:.1%} after the supervised start, and {after:.1%} after GRPO")

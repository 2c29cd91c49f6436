"""The instruct workload, which both arms share."""

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS = 32
GLOBAL_BATCH = 16
MICRO_BATCH = 4
MAX_LENGTH = 512
LEARNING_RATE = 1e-5
# The first is a warm-up.
EPOCHS = 2

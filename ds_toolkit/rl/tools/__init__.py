"""Tools and environments for GRPO: the processes that run them, and the turns of an episode."""

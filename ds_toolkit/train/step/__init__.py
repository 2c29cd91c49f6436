"""Run optimizer steps: the runners, the sources that feed them, and what is counted and checked between steps."""

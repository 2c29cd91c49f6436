"""Report on a run: terminal output, metrics.jsonl, run.json and model cards."""

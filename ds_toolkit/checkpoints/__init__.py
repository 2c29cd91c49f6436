"""The output folder of a run: checkpoints, resuming, the saved model, export, and upload to the hub."""

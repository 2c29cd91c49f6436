"""Save and restore a run's checkpoints and its final model, and check that they fit on the disk."""

"""Manage a rank's model, its wrapper (a DeepSpeed engine or DDP), its optimizer state and its optional kernels."""

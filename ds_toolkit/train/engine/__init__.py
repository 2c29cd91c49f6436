"""Hold a rank's model with its wrapper (a DeepSpeed engine or DDP), its optimizer state and its optional kernels."""

"""A rank's model inside its engine (DeepSpeed, DDP or none), with its optimizer state and its kernels."""

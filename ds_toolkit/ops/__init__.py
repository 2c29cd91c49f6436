"""Operations that save time or memory, applied to unmodified models from outside."""

"""Classification and regression on texts."""

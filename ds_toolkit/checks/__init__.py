"""The start-up checks, which find out which optimisations are exact for a model."""

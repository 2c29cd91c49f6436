"""Other tools' settings files, converted to ours."""

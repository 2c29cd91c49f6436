"""Convert other tools' settings files to our flags."""

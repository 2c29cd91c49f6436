"""`ds-toolkit generate`: many prompts over many devices."""

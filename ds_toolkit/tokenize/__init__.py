"""From examples to tokens: chat templates, prompt formats and images."""

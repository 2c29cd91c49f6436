"""--streaming: read and tokenise a corpus a window at a time, while the run trains."""

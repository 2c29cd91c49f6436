"""Speech recognition with Whisper's family: a clip of audio becomes its transcript."""

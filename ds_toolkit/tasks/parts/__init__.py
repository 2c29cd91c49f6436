"""The parts that several tasks are composed of, and their interfaces."""

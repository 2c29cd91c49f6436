"""The command line: parse each subcommand's arguments, and print its result."""

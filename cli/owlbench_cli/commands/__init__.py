"""One module per command. Each parses flags, calls the library and prints."""

"""One file per command: the order of its stages."""

"""Settings and recipes. Nothing here imports torch."""

"""The dense detector: every patch predicts a class and a box, so it needs no proposals."""

"""Class activation maps (CAMs), learned from tags on frozen tokens."""

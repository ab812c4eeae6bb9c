"""The one training loop, with its schedules, samplers and checkpoints. It knows no model."""

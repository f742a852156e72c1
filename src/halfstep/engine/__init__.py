"""The one training loop, with its optimizers, schedules, precision and checkpoints."""

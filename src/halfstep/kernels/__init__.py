"""The tuned operations. Each has a plain PyTorch twin: its oracle, its fallback and its GPU path."""

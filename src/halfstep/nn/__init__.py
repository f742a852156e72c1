"""Layers that work on packed batches."""

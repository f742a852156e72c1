"""Metric files and the progress display."""

"""Manifests, audio, text, vocabularies and the batch plan."""

"""Helpers that every other package may use: checks, seeds, tensors, files and warnings."""

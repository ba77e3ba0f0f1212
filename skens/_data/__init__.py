"""Validation of the arguments of `fit`: inputs, targets, sample weights and groups."""

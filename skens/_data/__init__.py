"""The arguments of `fit`, checked once: inputs, targets, weights and groups."""

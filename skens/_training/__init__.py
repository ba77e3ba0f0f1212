"""Training: the `Trainer`, its epoch loop, and the adapter to skorch."""

"""Tables as people have them, turned into a matrix of numbers. It knows nothing of torch."""

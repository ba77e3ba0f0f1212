"""Several torch modules as one callable with a member axis."""

"""The version of skens."""

__version__ = "0.1.0"

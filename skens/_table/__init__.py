"""Encode raw tables as numeric matrices. This package doesn't use torch."""

"""Adapters for the standard library."""

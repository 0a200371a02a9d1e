"""Ranks that torchferry starts itself, on this machine."""

"""Crossings as the rest of torchferry makes them: with every adapter in place, and every failure explained."""

from torchferry import _adapters

__all__ = ["_adapters"]

"""Packing as the rest of torchferry does it: with every adapter in place, and every failure explained."""

from torchferry import _adapters as _adapters

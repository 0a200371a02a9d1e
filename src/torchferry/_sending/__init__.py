"""Packing as the rest of torchferry does it: with every adapter in place, and every failure explained."""

from torchferry import _adapters as _adapters
from torchferry._state import libraries as libraries  # importing it has each launch compare the libraries

"""Small tools that any layer may use. They import nothing from the rest of torchferry, and do not import torch."""

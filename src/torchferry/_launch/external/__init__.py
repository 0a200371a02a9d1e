"""Ranks that an external launcher, torchrun or `srun`, has started."""

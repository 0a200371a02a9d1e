"""The accelerator, whichever kind it is, and the random state that includes its generator.

No other package names a kind of accelerator, apart from CUDA's sharing of tensors between processes.
"""

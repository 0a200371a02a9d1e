"""The accelerator, whichever kind it is, and the random state that includes its generator.

Code that calls `torch.cuda` fails on other accelerators. `torch.accelerator` is not enough either: it has no random
state in the older supported releases, and some of its questions start the driver, after which a fork of this process
cannot use the device.

So `accelerator` asks the device's own module, and asks in a short-lived fork where a question might start the driver.
`rng` reads, seeds and restores the generators. No other package names a kind of accelerator, apart from CUDA's sharing
of tensors between processes.
"""

"""Ranks that torchferry starts itself, on this machine.

The caller is not a rank. It packs each call, supervises the ranks, and writes their changes back to its own objects.

    pool        in the caller: the steps of one call, from packing to the write-back
    starting    in the caller: whether new ranks can be forks of the caller, which need nothing pickled
    processes   in the caller: hears the ranks' messages, and stops, kills and removes their processes
    rank_main   in a rank: performs one request after another
    rendezvous  how the ranks find each other
"""

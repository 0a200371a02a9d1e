"""Turns objects into a payload and back. This layer knows nothing of workers, and does not explain its failures.

    packing.pack(obj)                                           unpacking.unpack(data)
      pickler  asks, for each object:                             runs the stream, whose rebuilders
        names                 can the receiver import it?         find their tensors' bytes and their
        functions, classes    if not, its code and state          descriptors in `unpack_context.current()`
        `ProgramState`        which of the user's variables go with it?
        registry              is there an adapter for its type?
      and writes the stream, then the `arena`'s bytes, then a manifest, into a `memory_file`.

Everything that one `pack` has learnt so far is in its `PackContext`, which adapters are handed.
"""

"""`torch.compile` under `parallel`: the caller and each replica run code that inductor has made for their own rows.

The compiler captures the script's code for the whole batch, as on one device, and autograd and the decompositions work
on that. Only the last step is ours. The same rules that split operators one by one turn the graph into a graph for each
process, which that process compiles. To the rest of `parallel`, such a segment is one more operator.

    graph ──► segment ── a collective, or an operator that cannot be split ──► segment ──► outputs

    hooks       which graphs are split, and what keeps split tensors out of the other ones
    graph       a graph's operators and values, apart from the compiler's own types
    planner     follows the rows through a graph, up to the end of a segment
    segments    a segment as it travels, and as each process compiles it
    stages      what a segment has to make for the nodes after it, and what can be freed
    runner      runs a graph as a series of stages, each of which is planned once
"""

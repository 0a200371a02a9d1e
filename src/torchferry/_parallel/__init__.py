"""`parallel`: shares out the calls of a module by rows, between the caller and its replicas.

Every process runs the whole of `forward` in Python, on tensors that have the whole batch's shape and hold only that
process's rows. Each operation on them either has a rule that gives one device's result, or gets the whole tensor.
So a wrong guess at the batch dimension, or a branch that is first taken at step 1,000, costs time and never a number.

    module     `parallel`, and the choice for each call: split along which dimension, or whole
    attempt    one split call in the caller, and its node in the caller's autograd graph
    replicas   the caller's side of the ranks, and `replica` theirs; `channel` carries tensors between them
    passes     the forward and the backward pass, as each process runs them
    mode       the dispatch mode, which applies `rules` and `reductions` to the tensors of `sharded`
    automatic  `torchferry run --nprocs`
"""

"""`parallel`: shares out a module's operators by rows, between the caller and its replicas.

The problem is to use N devices for a program that was written for one, with the same results. Running its Python
in every process does not work: its state can be neither copied nor undone in general, and its side effects repeat. So
the Python runs once, in the caller, and a replica runs only torch's operators, on its own rows.

    caller                                                           replica
      the script, autograd      tensors of the whole batch's shape
      dispatcher ── a plan ──►  computes the caller's rows
                       └──────  instructions, without waiting ─────►  computes its rows
      a value is needed ◄─────  collectives on a private group ────►

A split tensor is a wrapper with the whole batch's shape, so autograd, hooks and the script see one device's tensors.
Whatever cannot work on parts gets a whole tensor, at the price of one collective. A wrong guess at where the batch is
therefore costs time, and never a number.

These words are used throughout:

    rows       the positions along a tensor's batch dimension, of which each process has some
    whole      said of a tensor whose elements are all in the caller
    term       one process's contribution to a sum over the rows; a tensor that is still in terms is a *partial sum*
    form       a split tensor's shape, strides, dtype and placement, which is all that a rule may look at
    rule       a function that says, for one operator and the forms of its operands, what each process needs and makes
    recipe     a rule's answer; a *plan* is a recipe made ready to run, and is kept for later calls of the same form
    lead       the operand whose rows the other operands must follow

The files, from the script down to the replicas:

    module, automatic   `parallel` and `torchferry run --nprocs`; `one_device` and `plain` have their patches to torch
    registry, direct    which modules are parallel, and the layers that a script applies outside their calls
    passes, costs       what happens around a call and a backward pass, and the estimate of whether splitting pays
    calls, mode         one call of a module, and the dispatch mode that it runs under
    report, summaries   the warnings, and the summary that is made from them and from `totals`; `checking` is `--check`
    dispatcher          where each operator goes; `starts` begins a split, and `views` and `whole` serve the rest
    rules, layers       how each operator is split, in the terms of `operation`; so are `indexing` and `reductions`
    variants            the `out=`, in-place and `_copy` forms of those operators; `randomness` has the ones that draw
    plans, program      what is worked out once for an operator, and what each process then runs; see also `kernels`
    tensor, storage     the wrapper, and the memory behind it; `placement` says who holds which elements
    copies, gradients   the weights on their way to the replicas, and their gradients on the way back
    replicas, replica   the two ends of `protocol`; `group` has the collectives, and `shared_memory` those of the CPU
    peers, job          the replicas' processes: workers of the caller's, or the other ranks of torchrun or `srun`
    functions           `rowwise`, by which each process calls a function of the user's on its own rows
    compiled            the same rules for the graphs of `torch.compile`
"""

"""Functions that each process calls on its own rows. This is the one case in which a replica runs the user's code.

torchferry cannot see into a Triton kernel, a C++ extension or NumPy code, and so would have to give it whole tensors.
If the user declares that it treats each row by itself, a call becomes one more operator, and its backward pass another.
Each process keeps its own autograd graph between the two, as a kernel keeps its workspace.

    rowwise     the decorator: which arguments have rows, and when the function is called whole after all
    packed      the same for a recurrent layer on a packed sequence, whose rows are not a dimension
    splitting   the caller's side: the plans of the two operators, and their node in the caller's graph
    payloads    the function as it travels, with the values that it reaches now
    kernels     what each process runs
"""

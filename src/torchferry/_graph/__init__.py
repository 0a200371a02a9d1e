"""Reads any graph of Python objects, tells whether it has changed, and puts it back.

Write-back, `map`, forked ranks and the state that workers get all have to know what an object holds. Asking the object
does not work, since `__getattr__`, `__iter__` and `__getstate__` run the user's code, and may hide or change what they
show. Looking at a sample or stopping at a limit does not work either: the one change that matters may lie anywhere. So
this package reads objects as CPython stores them, and reads all of them.

    edges       what one object holds, under links that can be followed, assigned and printed
    search      all that some objects lead to, at the speed of C but without the links
    rows        lets a search pass through a long container of plain rows without recording each
    unchanging  has an object read once for all the searches of one launch
    digest      a number that changes with any byte of a value
    snapshot    what has changed since a moment, as changes that can be repeated elsewhere or undone
    referents   whether some objects still hold what they held, at the speed of C
    replacing   puts one object in the place of another, wherever that is held
    tensors     how to read a tensor's values; `writes` notices a write on an accelerator without waiting for it
    variables   the globals, class attributes and closures in which code keeps values; `code_refs` reads the code
    fields      the defaults of dataclasses and the like, which a library has copied out of the class's body
    ownership   which modules are the user's, and which are libraries

Nothing here imports torch until it meets a tensor, except `snapshot`, `tensors` and `writes`.
"""

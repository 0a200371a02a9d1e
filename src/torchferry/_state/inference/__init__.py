"""Everything that torchferry concludes from the text of the user's program, because no value can tell it.

    per_rank            Which globals does a top level compute from the rank? Each rank keeps its own of those.
    settings, effects   Under the drop-ins, is a global a setting of the parent's, or a total of each worker's?
    library_variables   Which of a library's half a million variables may the program have changed?
    usage               Which attributes do the user's own methods mention, and join across the ranks?

`sources`, `mentions` and `rank_flow` read the text for them. Reading can be wrong, so a launch prefers a fork of the
caller, which needs none of these answers. The logger `torchferry` gives the answers at the level `DEBUG`.
"""

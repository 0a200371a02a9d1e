"""`launch`: one function in N ranks.

launch      seeds, devices and write-back around the user's function
  ranks     packs once and starts the ranks, each of which runs `rank.RankRole`
  supervisor  listens to them until all have returned, or one has failed
  failures  tells the first cause from its consequences
"""

"""`Ranks.map`: calls a function for each of many items, each in one rank, and yields the results in order.

One request for each item would cost more than a small item does. Giving each rank an equal share at the start would
leave ranks idle when items differ in cost, and cannot serve an endless source. So the function and its arguments go to
every rank once, as a kept value. The items follow in chunks, whose size adapts to how long the items take.

    scheduler    in the caller: hands out the chunks and orders the results, with a bar from `progress`
    runner       in a rank: the tasks that keep the function and run a chunk
    items        in a rank: runs one item so that it cannot affect the next
    item_copies  copies an item or a result before anything can change it

Under torchrun or `srun`, `external/pool.py` takes the place of the first two.
"""

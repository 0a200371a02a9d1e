"""`shard` and `gather` on real ranks."""

import itertools
import pickle
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import torchferry
from tests.data.helpers import ITEMS, Lazy, Stream, Wrapper, batches, draw_all, items, seed_all
from torchferry import gather, rank, shard

pytestmark = pytest.mark.filterwarnings("ignore:Every rank reads")


def launch(fn, *args, nprocs=2):
    return torchferry.launch(fn, *args, nprocs=nprocs, device="cpu", timeout=120)


def train(loader):
    """The batches of a pass, with a collective in each step, as DDP has, and an optimizer's step."""
    seen, optimizer = [], torch.optim.SGD([torch.ones(1)])
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        optimizer.step()
        seen.append([int(n) for n in batch])
    return seen


def flat(by_rank):
    return sorted(n for own in by_rank for batch in own for n in batch)


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught)


def shuffled():
    return data.DataLoader(range(24), 2, shuffle=True)


LOADERS = {
    "shuffled": shuffled,
    "lazy": lambda: data.DataLoader(range(24), 2, sampler=Lazy(size=24)),
    "own_generator": lambda: data.DataLoader(range(24), 2, True, generator=torch.Generator().manual_seed(rank())),
    "wrapper": lambda: Wrapper(shuffled()),
    "stream": lambda: data.DataLoader(Stream(24, shuffle=True), 2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_one_shared_order_and_a_new_one_each_epoch(name):
    def run(build):
        warnings.filterwarnings("error", "The ranks repeat")
        seed_all(rank())
        loader = build()
        share = shard(loader)
        return [train(share), train(share), train(shard(loader)), train(shard(loader)), train(shard(build()))]

    by_rank = launch(run, LOADERS[name], nprocs=3)
    for epoch in zip(*by_rank, strict=True):
        assert flat(epoch) == list(range(24))
    assert all(one != other for one, other in itertools.combinations(by_rank[0], 2))


def test_the_seed_of_the_launch_decides_the_order():
    def run(seed):
        torch.manual_seed(seed)
        return train(shard(shuffled()))

    assert launch(run, 1) == launch(run, 1) != launch(run, 2)


class Augmented(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(draw_all())


@pytest.mark.parametrize(("workers", "wrap"), [(0, None), (1, None), (0, Wrapper)])
def test_augmentation_and_dropout_differ_by_rank(workers, wrap):
    def run():
        loader = data.DataLoader(Augmented(), num_workers=workers)
        share = shard(wrap(loader) if wrap else loader)
        drawn = []
        for _ in range(2):
            seed_all(0)
            drawn += [n for batch in share for n in (*batch[0].tolist(), *draw_all())]
        return drawn

    first, second = launch(run)
    assert len(first) == 24
    assert not set(first) & set(second)


def test_ranks_stay_alike_until_they_iterate_and_a_restored_state_is_kept():
    def run():
        seed_all(0)
        share = shard(shuffled())
        before = torch.rand(()).item()
        running = iter(share)
        next(running)
        place, generator = share.state_dict(), torch.get_rng_state()
        rest = [(batch.tolist(), torch.rand(()).item()) for batch in running]
        resumed = shard(shuffled())
        resumed.load_state_dict(place)
        torch.set_rng_state(generator)
        assert [(batch.tolist(), torch.rand(()).item()) for batch in resumed] == rest
        return before

    first, second = launch(run)
    assert first == second


class Uneven(data.IterableDataset):
    def __init__(self, sizes, says_so=True):
        self.sizes, self.splits_by_rank = sizes, says_so

    def __iter__(self):
        return iter(range(100 * rank(), 100 * rank() + self.sizes[rank()]))


@pytest.mark.parametrize(
    ("uneven", "expected"),
    [
        ("pad", [[0, 1, 0, 1, 0], [100, 101, 102, 103, 104], [200, 201, 202, 200, 201]]),
        ("drop", [[0, 1], [100, 101], [200, 201]]),
    ],
)
def test_ranks_agree_on_when_an_uneven_stream_stops(uneven, expected):
    def run():
        share = shard(data.DataLoader(Uneven([2, 5, 3])), uneven=uneven)
        assert len(train(itertools.islice(share, 2))) == 2
        return items(train(share)), items(share), items(train(share))

    assert launch(run, nprocs=3) == [(own, own, own) for own in expected]


def test_a_pass_that_was_cut_short_does_not_speak_for_the_next():
    def run():
        stream = Uneven([9, 9])
        share = shard(data.DataLoader(stream), uneven="drop")
        train(itertools.islice(share, 5))
        stream.sizes = [9, 3]
        dist.barrier()
        running = iter(share)
        first = [next(running)] if rank() == 0 else []  # before rank 1 has begun again
        dist.barrier()
        return len(train(itertools.chain(first, running)))

    assert launch(run) == [3, 3]


def test_a_rank_resumes_in_the_middle_of_its_padding():
    def run():
        share, resumed = (shard(data.DataLoader(Uneven([3, 7]))) for _ in range(2))
        train(itertools.islice(share, 4))
        resumed.load_state_dict(share.state_dict())
        return items(train(resumed))

    assert launch(run) == [[1, 2, 0], [104, 105, 106]]


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_a_rank_that_never_comes_is_not_waited_for(uneven):
    def run():
        from torchferry._data import agreement

        agreement._ABSENT_AFTER = 0.1
        if rank() == 0:
            with pytest.warns(UserWarning, match=r"Ranks \[1\] are not going through"):
                assert items(shard(data.DataLoader(Uneven([2, 3])), uneven=uneven)) == [0, 1]
        dist.barrier()

    launch(run)


@pytest.mark.parametrize(("uneven", "steps"), [("pad", 5), ("drop", 2)])
def test_no_hang_where_an_uneven_stream_does_not_say_so(uneven, steps):
    def run():
        seen = []
        text = warned(lambda: seen.extend(train(shard(data.DataLoader(Uneven([4, 10], False)), uneven=uneven))))
        return len(seen), "they read different first batches" in text

    counts, reported = zip(*launch(run), strict=True)
    assert counts == (steps, steps)
    assert any(reported)


def test_no_hang_where_a_subclass_skips_batches():
    class Skips(data.DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if batch[0] not in (1, 3))

    assert launch(lambda: items(train(shard(Skips(range(8)))))) == [[0, 2, 4, 6], [5, 7, 7, 7]]
    with pytest.raises(RuntimeError, match=r"ranks \[1\] do not have"):
        launch(lambda: train(shard(Skips(range(8)), uneven="exact")))


def test_a_rank_with_no_batch_to_repeat_says_so():
    assert launch(lambda: train(shard(data.DataLoader(Uneven([2, 0])), uneven="drop"))) == [[], []]
    with pytest.raises(Exception, match="Rank 1 got no batch"):
        launch(lambda: train(shard(data.DataLoader(Uneven([2, 0])), uneven="pad")))


def test_one_rank_may_go_through_a_share_alone():
    def run():
        from torchferry._data import agreement

        agreement._BRIEF_WAIT = 0.1 if rank() else 1000  # rank 0 has nothing to wait for
        alone = [items(shard(LOADERS[name]())) for name in ("stream", "wrapper")] if rank() == 0 else []
        dist.barrier()
        return alone + ([items(shard(shuffled()))] if rank() == 1 else [])

    assert [[len(seen) for seen in own] for own in launch(run)] == [[12, 12], [12]]


@pytest.mark.parametrize("lookers", [[0], [0, 1]])
@pytest.mark.parametrize("anew", [False, True])
def test_a_look_at_one_batch_leaves_the_ranks_in_one_order(anew, lookers):
    def run():
        warnings.filterwarnings("error", "The ranks repeat")
        share = shard(shuffled())
        if rank() in lookers:
            next(iter(share))
        return train(shard(shuffled()) if anew else share)

    assert flat(launch(run)) == list(range(24))


def test_ranks_that_fall_out_of_order_are_told():
    class Ungoverned:
        def __iter__(self):
            return iter(random.Random().sample(ITEMS, 23))

    def run():
        share = shard(shuffled())
        share.set_epoch(rank())
        return warned(lambda: train(share)) + warned(
            lambda: train(shard(data.DataLoader(ITEMS, 4, sampler=Ungoverned())))
        )

    text = "".join(launch(run))
    assert "they were at different epochs" in text
    assert "its sampler does not give them one order" in text


@pytest.mark.parametrize("loader", [shuffled(), Wrapper(shuffled()), batches(shuffled())], ids=type)
def test_a_share_may_be_made_before_the_launch(loader):
    def run(implicit, explicit):
        return train(implicit), train(shard(implicit)), train(shard(explicit[rank()]))

    implicit = shard(loader)
    assert len(batches(implicit)) == 12
    by_rank = launch(run, implicit, [shard(loader, rank=n, world_size=2) for n in range(2)])
    for epoch in zip(*by_rank, strict=True):
        assert flat(epoch) == list(range(24))


def test_one_ranks_share_in_every_rank_is_reported():
    first, second = launch(lambda share: warned(lambda: train(share)), shard(shuffled(), rank=0, world_size=2))
    assert "reading the share" not in first
    assert "Rank 1 is reading the share of rank 0" in second


@pytest.mark.parametrize("size", [0, 3, 23])
def test_gather_gives_each_output_once_in_the_one_device_order(size):
    def run():
        class Output:
            def __init__(self, batch):
                self.numbers = batch.to(torch.bfloat16) * torch.ones((), requires_grad=True)

        return [
            items(
                output.numbers.detach() for output in gather(Output(batch) for batch in shard(loader, uneven="exact"))
            )
            for loader in (data.DataLoader(range(size), 3), data.DataLoader(Stream(size), 3))
        ]

    assert launch(run, nprocs=3) == [[list(range(size))] * 2] * 3


def test_gather_fails_in_every_rank_or_in_none():
    def run():
        loader = data.DataLoader(range(5))
        with pytest.raises(ValueError, match="uneven='pad', which repeated"):
            gather(batches(shard(loader, uneven="pad")))
        with pytest.raises(ValueError, match="uneven='drop', which left out"):
            gather(batches(shard(loader, uneven="drop")))
        with pytest.raises(ValueError, match=r"\[7, 9\] outputs"):
            gather([None] * (7 + 2 * rank()))
        with pytest.raises(pickle.PicklingError, match="outputs of rank 1"):
            gather([(n for n in ITEMS) if rank() else None])
        with pytest.raises(TypeError, match="one output for each batch, not a Tensor"):
            gather(torch.ones(3))
        with pytest.warns(UserWarning, match="one-device order is not known"):
            assert gather(items(shard(data.DataLoader(Uneven([1, 3])), uneven="exact"))) == [0, 100, 101, 102]
        return gather(items(shard(loader, uneven="exact")))

    assert launch(run) == [[0, 1, 2, 3, 4]] * 2


def test_gather_warns_of_an_output_for_each_item_and_of_nothing_else():
    def run():
        long, short = (list(shard(data.DataLoader(range(size), 2), uneven="exact")) for size in (12, 8))
        return [warned(lambda mine=mine: gather(mine)) for mine in (long, short, [0.5], torch.cat(short).tolist())]

    for *quiet, loud in launch(run):
        assert quiet == [""] * 3 and "not for each item" in loud


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(data.random_split(range(40), [32, 8])[0], 2),
        lambda: data.DataLoader(data.random_split(range(40), [32, 8])[0], 2, shuffle=True),
        lambda: torch.randperm(32).split(2),
    ],
    ids=["split", "shuffled split", "list"],
)
def test_data_that_was_drawn_after_seeding_by_rank_gets_a_warning(make):
    def run():
        quiet = "".join(warned(lambda: train(shard(make()))) for _ in range(2))
        seed_all(rank())
        return quiet, warned(lambda: train(shard(make())))

    first, second = zip(*launch(run), strict=True)
    assert first == ("", "") and "they hold different data" in "".join(second)


def test_a_sampler_that_counts_its_passes_wants_one_share():
    class Window(data.Sampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(4 * self.passes, 4 * self.passes + 4))

    def run():
        loader, seen = data.DataLoader(range(40), sampler=Window()), []
        share = shard(loader)
        quiet = warned(lambda: seen.extend(gather(items(share)) for _ in range(2)))
        return seen, quiet, warned(lambda: items(shard(loader)))

    for seen, quiet, loud in launch(run):
        assert (seen, quiet) == ([[4, 5, 6, 7], [8, 9, 10, 11]], "") and "loader.sampler.passes counts passes" in loud


@pytest.mark.parametrize("last_step", [0, 1, 2])
def test_a_break_in_an_exact_pass_is_no_alarm(last_step):
    def read():
        warnings.simplefilter("error", torchferry.FerryWarning)
        share = torchferry.shard(torch.utils.data.DataLoader(range(5), shuffle=True), uneven="exact")
        for step, _ in enumerate(share):  # 2, 2 and 1 batches
            if step == last_step:
                break
        return [sorted(torchferry.gather(list(map(int, share)))) for _ in range(2)]

    assert torchferry.launch(read, nprocs=3, timeout=60) == [[list(range(5))] * 2] * 3


def test_an_exact_pass_that_one_rank_made_alone_is_an_alarm():
    def read():
        warnings.simplefilter("error", torchferry.FerryWarning)
        share = torchferry.shard(torch.utils.data.DataLoader(range(9), shuffle=True), uneven="exact")
        list(zip(range(2 * torchferry.rank()), share, strict=False))
        list(share)

    with pytest.raises(torchferry.FerryWarning, match="at different epochs"):
        torchferry.launch(read, nprocs=2, timeout=60)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.arange(8), "Every rank has given the same outputs"),
        (lambda: torchferry.shard(torch.arange(8)), "one-device order is not known"),
    ],
    ids=["no share", "a loader over a share"],
)
def test_gather_warns_of_a_loader_that_shard_has_not_split(make, message):
    def read():
        loader = torch.utils.data.DataLoader(make(), 2)
        with pytest.warns(torchferry.FerryWarning, match=message):
            torchferry.gather(loader)

    torchferry.launch(read, nprocs=2)


class Noisy(data.Dataset):
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.random()


def test_the_generators_in_a_long_list_differ_by_rank():
    def run():
        dataset = data.ConcatDataset([Noisy(seed) for seed in range(300)])
        share = shard(data.DataLoader(dataset, batch_size=None))
        return [list(share), list(share)]

    for first, second in zip(*launch(run), strict=True):
        assert len(first) == len(second) == 300
        assert not set(first) & set(second)

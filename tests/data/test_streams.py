"""The streams of other libraries, built for one device."""

import datasets
import litdata
import pytest
import torch
import webdataset
from torch.utils import data

import torchferry
from tests.lightning.parts import Line, trainer
from torchferry import gather, launch, shard

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning", "ignore:Every rank reads")
ITEMS = list(range(23))


def parts(count):
    return [each.tolist() for each in torch.tensor(ITEMS).tensor_split(count)]


def tar_files(folder, count, **options):
    for at, numbers in enumerate(parts(count)):
        with webdataset.TarWriter(str(folder / f"{at}.tar")) as writer:
            for number in numbers:
                writer.write({"__key__": f"item{number}", "cls": number})
    urls = [str(folder / f"{at}.tar") for at in range(count)]
    return webdataset.WebDataset(urls, shardshuffle=False, **options).decode().map(lambda item: noted(item["cls"]))


def hugging_face(folder, count):
    def rows(shards):
        yield from ({"number": noted(number)} for numbers in shards for number in numbers)

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": parts(count)}).map(dict)


def chunks(folder, count):
    writer = litdata.streaming.Cache(str(folder), chunk_size=len(ITEMS) // count + 1)
    for number in ITEMS:
        writer[number] = number
    writer.done()
    writer.merge()
    return litdata.StreamingDataset(str(folder), transform=noted)


def noted(number):
    vars(torch).setdefault("numbers_read", []).append(number)
    return number


def numbers(batch):
    return (batch["number"] if isinstance(batch, dict) else batch).tolist()


def evaluate(loader):
    outputs = gather([numbers(batch) for batch in shard(loader)])
    return [number for batch in outputs for number in batch], len(vars(torch)["numbers_read"])


@pytest.mark.parametrize(
    ("make", "count", "is_divided"),
    [(tar_files, 4, True), (tar_files, 3, False), (hugging_face, 4, True), (hugging_face, 1, False), (chunks, 4, True)],
)
def test_each_item_comes_once_in_order_and_a_rank_reads_only_its_part(make, count, is_divided, tmp_path):
    loader = (litdata.StreamingDataLoader if make is chunks else data.DataLoader)(make(tmp_path, count), batch_size=2)
    found, read = zip(*launch(evaluate, loader, nprocs=2), strict=True)
    assert found == (ITEMS, ITEMS) and sum(read) == len(ITEMS) * (1 if is_divided else 2)


def test_a_stream_that_is_made_for_the_ranks_is_not_split_twice(tmp_path):
    def work(tars, folder):
        streams = tars, litdata.StreamingDataset(folder, drop_last=False)
        return [[int(each) for each in shard(data.DataLoader(stream, None))] for stream in streams]

    chunks(folder := tmp_path / "chunks", 4)
    found = launch(work, tar_files(tmp_path, 2, nodesplitter=webdataset.split_by_node), str(folder), nprocs=2)
    assert [sorted(first + second) for first, second in zip(*found, strict=True)] == [ITEMS] * 2


def test_the_first_items_of_a_stream_are_those_of_one_device():
    loader = data.DataLoader(hugging_face(None, 4).take(9), 2)
    assert launch(evaluate, loader, nprocs=2)[0][0] == ITEMS[:9]


def epochs(loader, count=2, **options):
    share = shard(loader, **options)
    return [[number for batch in share for number in numbers(batch)] for _ in range(count)]


def together(by_rank):
    return [sorted(first + second) for first, second in zip(*by_rank, strict=True)]


def test_a_split_by_take_and_skip_stays_that_of_one_device():
    rows = hugging_face(None, 4).shuffle(seed=1, buffer_size=9)
    for part in (rows.take(8), rows.skip(8)):
        expected = sorted(row["number"] for row in part)
        assert together(launch(epochs, data.DataLoader(part, 2), nprocs=2)) == [expected] * 2


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_tar_files_that_are_read_whole_may_be_shuffled_and_sliced(workers, tmp_path):
    loader = data.DataLoader(tar_files(tmp_path, 4).slice(20).shuffle(8), 2, num_workers=workers)
    by_rank = launch(epochs, loader, nprocs=2)
    assert together(by_rank) == [ITEMS[:20]] * 2 and by_rank[0][0] != by_rank[0][1]


def test_litdata_loses_no_item_to_padding_or_to_being_made_in_a_rank(tmp_path):
    def work(folder, uneven):
        return epochs(
            litdata.StreamingDataLoader(litdata.StreamingDataset(folder, shuffle=True), batch_size=5), 4, uneven=uneven
        )

    chunks(tmp_path, 4)
    assert together(launch(work, str(tmp_path), None, nprocs=2)) == [ITEMS] * 4
    assert [sorted({*each}) for each in together(launch(work, str(tmp_path), "pad", nprocs=2))] == [ITEMS] * 4


def test_padding_does_not_count_as_a_pass_of_the_stream():
    class Counting(data.IterableDataset):
        splits_by_rank, passes = True, 0

        def __iter__(self):
            self.passes += 1
            return iter([10 * self.passes + torchferry.rank()] * (1 + torchferry.rank()))

    found = launch(lambda loader: epochs(loader, uneven="pad"), data.DataLoader(Counting()), nprocs=2)
    assert [[each[0] for each in own] for own in found] == [[10, 20], [11, 21]]


def test_a_state_from_when_streams_were_read_whole_resumes_where_it_was_saved():
    state = {"world_size": 2, "rank": 1, "seed": 5, "epoch": 0, "steps": 2, "batches": None, "history": []}
    share = shard(data.DataLoader(hugging_face(None, 4), 4), rank=1, world_size=2)
    share.load_state_dict(state | {"own_state": None, "read": 0})
    assert list(map(numbers, share)) == [[20, 21, 22]]
    del torch.numbers_read


class NotesItsRank(data.IterableDataset):
    splits_by_rank = True

    def __init__(self):
        self.own = ITEMS[torchferry.rank() :: torchferry.world_size()]

    def __iter__(self):
        return iter(self.own)


def test_a_stream_that_has_noted_the_callers_rank_is_refused():
    with pytest.raises(ValueError, match=r"same batches.*inside the launched function"):
        launch(lambda loader: list(shard(loader)), data.DataLoader(NotesItsRank()), nprocs=2)


class Counting(Line):
    def __init__(self):
        super().__init__()
        self.seen = []

    def test_step(self, batch):
        self.seen += numbers(batch)
        self.log("items", float(len(numbers(batch))), reduce_fx="sum", batch_size=1)

    def predict_step(self, batch):
        return numbers(batch)


@pytest.mark.parametrize("count", [1, 4])
def test_lightning_gives_each_item_to_one_rank(count, tmp_path):
    loader = data.DataLoader(tar_files(tmp_path, count), 4)
    assert trainer().test(model := Counting(), loader, verbose=False) == [{"items": 23}]
    assert model.seen == [each for batch in trainer().predict(model, loader) for each in batch] == ITEMS

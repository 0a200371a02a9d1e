import datasets
import webdataset
from datasets.distributed import split_dataset_by_node

from torchferry._compat import streams


def test_a_stream_shows_its_steps_its_sources_and_its_split():
    def rows(files):
        yield from ({"file": each} for each in files)

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": ["a", "b"]})
    usual = stream.map(dict).filter(bool).select_columns("file").shuffle(seed=0).with_format("torch")
    assert streams.can_divide(usual) and sorted(streams.sources_of(usual)[0]) == ["a", "b"]
    assert not any(map(streams.can_divide, (stream.skip(1), stream.map(lambda row, _: row, with_indices=True))))
    assert (streams.parts_of(stream), streams.parts_of(split_dataset_by_node(stream, 0, 2))) == (1, 2)
    streams.take_examples(stream, stream.shard(2, 1))
    assert list(stream) == [{"file": "b"}]


def test_a_split_by_position_and_a_shuffle_by_the_clock_are_recognized():
    rows = datasets.Dataset.from_dict({"number": range(4)}).to_iterable_dataset().shuffle(seed=0)
    assert list(map(streams.takes_or_skips, (rows, rows.take(1).map(dict), rows.skip(1)))) == [False, True, True]
    stages = webdataset.shuffle(9), webdataset.shuffle(9, seed=0), webdataset.decode(), iter
    assert list(map(streams.is_unseeded_shuffle, stages)) == [True, False, False, False]

import functools

import pytest

from torchferry._compat import caches


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 16])
def test_each_call_is_read_back_with_its_result(maxsize, typed):
    cached = functools.lru_cache(maxsize, typed)(lambda *args, **keywords: {"result": object()})
    calls = [((), {}), ((1,), {}), (("a",), {}), (((1, 2),), {}), ((object(), 2.5), {"k": 1, "j": int}), ((), {"k": 2})]
    assert caches.entries(cached) == []
    expected = [(args, keywords, cached(*args, **keywords)) for args, keywords in calls]
    assert caches.entries(cached) == expected


@pytest.mark.parametrize("maxsize", [None, 16])
def test_a_filled_cache_answers_without_running_its_function(maxsize):
    calls = []

    @functools.lru_cache(maxsize)
    def double(number, scale=2):
        calls.append(number)
        return number * scale

    assert (double(1), double(2)) == (2, 4)
    caches.fill(double, [((1,), {}, "one"), ((3,), {"scale": 5}, "three")])
    assert [double(1), double(2), double(3, scale=5), double(4)] == ["one", 4, "three", 8]
    assert calls == [1, 2, 4]

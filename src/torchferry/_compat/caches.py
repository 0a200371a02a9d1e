"""What `functools.lru_cache` holds, which only the garbage collector sees. tests/compat/test_caches.py checks it."""

import functools
import gc
from typing import Any

Cache: Any = type(functools.lru_cache(repr))
#: The arguments and the keywords of a call, and its result.
Entry = tuple[tuple[Any, ...], dict[str, Any], Any]


def entries(cached: Any) -> list[Entry]:
    """Returns the calls that it remembers, the oldest first."""
    if not (size := cached.cache_info().currsize):
        return []
    held, options = gc.get_referents(cached), cached.cache_parameters()
    # The keywords follow this mark in a key. It comes after all the entries, any of which may be a bare object too.
    mark = next(each for each in reversed(held) if type(each) is object)
    if options["maxsize"] is None:
        pairs = list(next(each for each in held if type(each) is dict).items())
    else:  # the cache's own class, and then the key, the result and the class of each link in its list
        step = 3 if type(held[3]) is type and held[3].__name__ == "_lru_list_elem" else 2
        pairs = list(zip(held[1 : size * step : step], held[2 : size * step + 1 : step], strict=True))
    return [(*_call_of(key, mark, options["typed"]), result) for key, result in pairs]


def _call_of(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(key) is not tuple:  # a lone integer or string is its own key
        return (key,), {}
    at = next((at for at, each in enumerate(key) if each is mark), None)
    if at is None:
        return key[: len(key) // (1 + is_typed)], {}
    count = (len(key) - 1 - at * (1 + is_typed)) // (2 + is_typed)
    pairs = key[at + 1 : at + 1 + 2 * count]
    return key[:at], dict(zip(pairs[::2], pairs[1::2], strict=True))


def fill(cached: Any, new: list[Entry]) -> None:
    """Has the cache remember these results, in place of any that it has for the same calls.

    Only a call adds an entry. So the function is given code that returns the results in turn, and is then called.
    """
    function, calls = cached.__wrapped__, [*new, *entries(cached)]
    usual, results = function.__code__, list[object]()
    constants = tuple(results if each == "results" else each for each in _last_result.__code__.co_consts)
    function.__code__ = _last_result.__code__.replace(co_consts=constants, co_freevars=usual.co_freevars)
    try:
        cached.cache_clear()
        for args, keywords, result in calls[: cached.cache_parameters()["maxsize"]]:
            results.append(result)
            cached(*args, **keywords)
    finally:
        function.__code__ = usual


def _last_result(*_ferry_args: object, **_ferry_keywords: object) -> object:
    results = "results"
    return results[-1]

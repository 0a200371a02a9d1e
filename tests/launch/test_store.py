import datetime
import threading

import pytest
import torch.distributed as dist

from torchferry._launch.local.rendezvous import EagerStore


def test_native_code_finds_in_it_all_that_a_file_store_has(tmp_path):
    other = dist.PrefixStore("group", dist.FileStore(str(tmp_path / "store"), -1))
    store = dist.PrefixStore("group", EagerStore(dist.FileStore(str(tmp_path / "store"), -1)))
    store.set("a", b"\xff\0")
    store.append("a", "!")
    assert (store.add("n", 2), other.add("n", 1), store.compare_set("n", "3", "4")) == (2, 3, b"4")
    assert store.multi_get(["a", "n"]) == [b"\xff\0!", b"4"] and store.num_keys() == other.num_keys()
    assert store.delete_key("a") and not other.check(["a"]) and store.check(["n"])
    for delay in (0.005, 0.1):
        (setter := threading.Timer(delay, other.set, [f"{delay}", "late"])).start()
        assert store.get(f"{delay}") == b"late"
        setter.join()
    store.set_timeout(datetime.timedelta(milliseconds=1))
    for wait in (lambda: store.get("never"), lambda: store.wait(["never"], datetime.timedelta(milliseconds=1))):
        with pytest.raises(RuntimeError, match="imeout"):
            wait()

"""The examples that fine-tune real models. All but the demo are marked slow."""

import functools
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
TEXT = "Café “Zur Fähre” opens at six.\n" * 40


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("command", [["finetune_gpt2.py", "--steps=4"], ["translate_t5.py"]], ids=["gpt2", "t5"])
def test_the_loss_falls_in_the_parent(command):
    done = subprocess.run([sys.executable, *command], cwd=EXAMPLES, capture_output=True, text=True, timeout=590)
    assert done.returncode == 0, done.stderr
    before, after = (float(re.search(rf"loss {when}: +([\d.]+)", done.stdout)[1]) for when in ("before", "after"))
    assert after < 0.9 * before and "100%" in done.stderr


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_demo_gets_the_same_losses_both_ways():
    command = [sys.executable, "side_by_side.py", "--steps=2", "--batch-size=4"]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=590)
    assert done.returncode == 0, done.stderr
    losses = [tuple(map(float, pair)) for pair in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+) ", done.stdout, re.MULTILINE)]
    assert len(losses) == 2 and all(alone == pytest.approx(split, abs=1e-3) for alone, split in losses)
    assert "split: model, 2 calls" in done.stderr


@pytest.fixture(scope="module")
def read_passages():
    return functools.partial(runpy.run_path(str(EXAMPLES / "passages.py"))["read_passages"], batch_size=4)


@pytest.mark.parametrize(
    ("saved_as", "newline", "read_as"),
    [("utf-8", "\n", "utf-8-sig"), ("utf-8-sig", "\r\n", "utf-8-sig"), ("cp1252", "\r", "cp1252")],
)
def test_the_demo_reads_the_same_words_however_they_were_saved(read_passages, tmp_path, saved_as, newline, read_as):
    (tmp_path / "text").write_text(TEXT, encoding=saved_as, newline=newline)
    assert " ".join(read_passages(tmp_path / "text", read_as, steps=9)).split() == TEXT.split()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*text: No such file"),
        (b"", "too short: it has 0 characters"),
        (b"A few words." + b"\n" * 2000, "too short: it has 12 characters"),
        (TEXT.encode("cp1252"), "--encoding cp1252"),
        (TEXT.encode("utf-16"), "--encoding .*utf-16"),
        (("plain " * 200).encode("utf-16-le"), "--encoding utf-16"),
    ],
    ids=["missing", "empty", "short", "cp1252", "utf-16", "utf-16 unmarked"],
)
def test_the_demo_says_what_is_wrong_with_a_file(read_passages, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_passages(tmp_path / "text", "utf-8-sig", steps=9)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_check_passes_the_demo():
    run = ["-m", "torchferry", "run", "--nprocs=2", "--device=cpu", "--check"]
    command = [sys.executable, *run, "one_device.py", "--steps=1", "--batch-size=2"]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=590)
    assert done.returncode == 0 and "and all agree" in done.stderr, done.stderr

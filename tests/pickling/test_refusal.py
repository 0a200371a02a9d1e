"""A user's or a plugin's reducer can refuse an object, in its own words."""

import pickle

import pytest

import torchferry
from tests.support import cross, output_of, run_script
from torchferry import _context
from torchferry._pickling import registry

pytestmark = pytest.mark.usefixtures("fork_and_template")

WORDS = "in-transaction", "It is in a transaction.", "call commit() first"


class Session:
    def __init__(self, busy=False):
        self.busy = busy


def reduce_session(session):
    if session.busy:
        raise torchferry.Refusal(*WORDS)
    return Session, ()


@pytest.fixture
def registered():
    torchferry.register(Session, reduce_session)
    yield
    del _context.process.state(registry.Registrations)[Session]


def test_explain_adds_the_path_to_a_reducers_refusal(registered):
    report = torchferry.explain({"idle": Session(), "busy": Session(busy=True)}, name="job")
    [problem] = report.problems
    assert (problem.path, problem.kind) == ("job['busy']", "Session")
    assert (problem.code, problem.reason, problem.fix) == WORDS
    assert "fix: call commit() first" in str(report)


def test_a_launch_raises_it_as_a_crossing_error(registered):
    with pytest.raises(torchferry.CrossingError, match="It is in a transaction") as caught:
        cross(Session(busy=True), lambda session: None)
    assert [(problem.path, problem.code) for problem in caught.value.report.problems] == [("session", WORDS[0])]
    assert cross(Session(), lambda session: session.busy) is False


def test_it_is_an_ordinary_exception():
    refusal = pickle.loads(pickle.dumps(torchferry.Refusal(code=WORDS[0], reason=WORDS[1], fix=WORDS[2])))
    assert (refusal.code, refusal.reason, refusal.fix) == WORDS
    assert str(refusal) == "It is in a transaction. Fix: call commit() first"


def test_code_is_refused_where_the_bytecode_cannot_be_read(tmp_path):
    source = """
        import json, torchferry
        from torchferry._compat import bytecode

        bytecode._READS = frozenset()  # as if a new Python had renamed these instructions
        def work():
            return json
        if __name__ == "__main__":
            [problem] = torchferry.explain([json.dumps, work], name="job").problems
            print(problem.path, problem.code, problem.reason)
    """
    said = output_of(run_script(tmp_path, source, ferry=False))
    assert said.startswith("job[1] unsupported torchferry cannot read the bytecode of Python 3.")

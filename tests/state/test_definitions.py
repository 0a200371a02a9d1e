"""Definitions and field defaults that a second import makes otherwise, on each way to start ranks."""

import textwrap

import pytest

from tests.support import output_of, run_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("start", ["default", "template", "fresh"], indirect=True),
    pytest.mark.usefixtures("start"),
]


@pytest.fixture(params=["script", "module"])
def printed(request, tmp_path):
    """Runs `main()` of a source that is the script itself, or a module that the script imports."""

    def run(source):
        source = textwrap.dedent(source)
        if request.param == "module":
            (tmp_path / "project.py").write_text(source)
            source = "from project import main\n"
        script = source + 'if __name__ == "__main__":\n    main()\n'
        return output_of(run_script(tmp_path, script, ferry=False)).splitlines()

    return run


def test_a_rank_runs_the_definitions_that_the_caller_has(printed):
    source = """
        import enum, os, random, torch, torchferry

        Label = enum.IntEnum("Label", random.sample("abcdefghijklmnop", 16))
        NAMES = {label: label.name for label in Label}

        class Noise(enum.Enum):
            LEVEL = random.random()

            def doubled(self):
                return 2 * self.value

        class First:
            origin = "first"

        class Resumed:
            origin = "resumed"

        if not os.path.exists("checkpoint"):
            def begin(step=0):
                return step

            @torch.no_grad()
            def decorated():
                return "first"

            class Schedule(First):
                def rate(self):
                    return super().origin

            class Policy:
                size = property(lambda self: 1)

                @classmethod
                def name(cls):
                    return "first"

            class OnlyAtFirst:
                @staticmethod
                def name():
                    return "only"
        else:
            def begin(step=100):
                return -step

            @torch.no_grad()
            def decorated():
                return "resumed"

            class Schedule(Resumed):
                def rate(self):
                    return None

            class Policy:
                size = property(lambda self: 2)

                @classmethod
                def name(cls):
                    return "resumed"

        class Warmup(Schedule):
            pass

        def read(label, warmup, *functions):
            labels = [(each.name, int(each), NAMES[each]) for each in Label], label, label is Label[label.name]
            classes = warmup.rate(), isinstance(warmup, Schedule), Policy.name(), Policy().size
            return labels, Noise.LEVEL.doubled(), begin(3), classes, [function() for function in functions]

        def main():
            open("checkpoint", "w").close()
            arguments = Label.c, Warmup(), decorated, OnlyAtFirst.name
            expected = [read(*arguments)] * 2
            print(torchferry.launch(read, *arguments, nprocs=2, device="cpu") == expected)
            with torchferry.Ranks(2, device="cpu") as ranks:
                print([ranks.run(read, *arguments) == expected for _ in range(2)])
    """
    assert printed(source) == ["True", "[True, True]"]


def test_a_definition_that_the_rank_has_chosen_stays(printed):
    source = """
        import os, torchferry

        if int(os.environ.get("RANK", 0)) == 0:
            def log():
                return "loud"

            class Writer:
                def mode(self):
                    return "w"
        else:
            def log():
                return "quiet"

            class Writer:
                def mode(self):
                    return None

        def main():
            print(torchferry.launch(lambda: (log(), Writer().mode()), nprocs=2, device="cpu"))
    """
    assert printed(source) == ["[('loud', 'w'), ('quiet', None)]"]


RECORDS = """
        import attrs, dataclasses, os, pydantic, random, torchferry, typing

        OFFSET = random.random()

        @dataclasses.dataclass
        class Plain:
            seed: float = random.random()
            own: int = {own}
            rows: list = dataclasses.field(default_factory=lambda: [OFFSET])

        @dataclasses.dataclass(slots=True, kw_only=True)
        class Derived(Plain):
            more: float = random.random()

        class Row(typing.NamedTuple):
            seed: float = random.random()
            own: int = {own}

        @attrs.define
        class Defined:
            _seed: float = random.random()
            own: int = attrs.field(default={own}, kw_only=True)

        @pydantic.dataclasses.dataclass
        class Checked:
            seed: float = random.random()
            own: int = {own}

        class Model(pydantic.BaseModel):
            seed: float = random.random()
            own: int = pydantic.Field({own}, ge=0)

        class Child(Model):
            _token: float = random.random()

        class Middle(pydantic.BaseModel):
            models: list[Model | None]
            plain: Plain

        class Outer(pydantic.BaseModel):
            middle: Middle

        def make():
            middle = Outer(middle={{"models": [{{}}], "plain": {{}}}}).middle
            return Plain(), Derived(), Row(), Defined(), Checked(), Model(), Child(), middle.models[0], middle.plain

        def drawn():
            seeds = [getattr(each, "seed", None) or each._seed for each in make()]
            declared = dataclasses.fields(Plain)[0].default, attrs.fields(Defined)[0].default
            return seeds, declared, Plain().rows, Derived().more, Child()._token

        def read():
            return drawn(), {{each.own for each in make()}}

        def main():
            for found, own in torchferry.launch(read, nprocs=2, device="cpu"):
                print(found == drawn(), own)
"""


def test_field_defaults_are_the_callers(printed):
    assert printed(RECORDS.format(own="7")) == ["True {7}", "True {7}"]


def test_a_field_default_that_is_computed_from_the_rank_is_the_ranks_own(printed):
    assert printed(RECORDS.format(own='int(os.environ.get("RANK", 0))')) == ["True {0}", "True {1}"]


@pytest.mark.parametrize("declaration", ["pydantic.BaseModel", "typing.NamedTuple"])
def test_a_default_that_is_no_class_attribute_may_be_the_only_use_of_the_rank(printed, declaration):
    source = f"""
        import os, pydantic, torchferry, typing

        class Config({declaration}):
            local_rank: int = int(os.environ.get("LOCAL_RANK", 0))

        def main():
            print(torchferry.launch(lambda: Config().local_rank, nprocs=2, device="cpu"))
    """
    assert printed(source) == ["[0, 1]"]


def test_a_factory_and_a_nested_model_read_the_callers_globals(printed):
    source = """
        import attrs, pydantic, random, torchferry

        FIRST, SECOND = random.random(), random.random()

        class Inner(pydantic.BaseModel):
            value: float = pydantic.Field(default_factory=lambda: FIRST)

        class Outer(pydantic.BaseModel):
            inner: Inner

        @attrs.define
        class Defined:
            value: float = attrs.Factory(lambda: SECOND)

        def read():
            return Outer(inner={}).inner.value, Defined().value

        def main():
            print(torchferry.launch(read, nprocs=1, device="cpu") == [read()])
    """
    assert printed(source) == ["True"]


def test_defaults_that_the_caller_has_given_to_a_constructor_arrive(printed):
    source = """
        import collections, dataclasses, torch, torchferry, typing

        Point = collections.namedtuple("Point", "x y z")

        @dataclasses.dataclass
        class Layer:
            activation: typing.Callable = torch.nn.functional.relu

        def main():
            Point.__new__.__defaults__ = 2, 3
            Layer.__init__.__defaults__ = (torch.nn.functional.silu,)
            print(torchferry.launch(lambda: (Point(1), Layer().activation.__name__), nprocs=1, device="cpu"))
    """
    assert printed(source) == ["[(Point(x=1, y=2, z=3), 'silu')]"]


def test_running_ranks_get_a_method_back_once_the_caller_has_undone_its_patch(printed):
    source = """
        import torchferry

        class Model:
            def name(self):
                return "original"

        def main():
            original, Model.name = Model.name, lambda self: "patched"
            with torchferry.Ranks(1, device="cpu") as ranks:
                first = ranks.run(lambda: Model().name())
                Model.name = original
                print(first, ranks.run(lambda: Model().name()))
    """
    assert printed(source) == ["['patched'] ['original']"]


def test_a_default_of_one_of_pydantics_own_types_is_the_callers(printed):
    source = """
        import dataclasses, pydantic, random, torchferry

        class Model(pydantic.BaseModel):
            required: int
            token: pydantic.SecretStr = pydantic.SecretStr(str(random.random()))

        @dataclasses.dataclass
        class Plain:
            url: pydantic.AnyUrl = pydantic.AnyUrl(f"file:///runs/{random.random()}")

        def read():
            return Model(required=1).token.get_secret_value(), str(Plain().url)

        def main():
            print(torchferry.launch(read, nprocs=1, device="cpu") == [read()])
    """
    assert printed(source) == ["True"]

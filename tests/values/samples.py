"""Annotations, each with values that must arrive exactly as they were sent."""

import dataclasses
import enum
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Protocol, TypeVar, Union
from zoneinfo import ZoneInfo

import attrs
import msgspec
import numpy
import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PrivateAttr
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType, TypedDict

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2027, 1, 1, 12, 0, 0, 5, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Status(enum.StrEnum):
    PAID = "paid"


class Level(enum.IntEnum):
    HIGH = 3


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Slug(str):
    pass


class Pair(NamedTuple):
    left: float
    right: str


@dataclasses.dataclass
class Animal:
    name: str
    weight: float = 1.5


@dataclasses.dataclass
class Dog(Animal):
    born: date | None = None


@dataclasses.dataclass(frozen=True)
class Price:
    cents: int

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)
        object.__setattr__(self, "label", f"{self.cents} cents")


class Box(msgspec.Struct, frozen=True, rename="camel"):
    side_length: float
    tags: Sequence[str] = ()


@attrs.frozen
class Parcel:
    weight: float
    sent: datetime


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


class Event(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    patches: list[Patch] = []
    meta: dict[str, Any] = {}


class Aliased(BaseModel):
    out: int = Field(serialization_alias="OUT")
    optional_out: int = Field(0, serialization_alias="OPTIONAL")
    into: int = Field(validation_alias="IN")
    either: int = Field(validation_alias=AliasChoices("a", "b"))
    deep: int = Field(validation_alias=AliasPath("path", 1, "to"))
    patch: Patch | None = None


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="forbid", frozen=True)
    first_name: str
    last_name: str = "Doe"

    @pydantic.computed_field
    @property
    def initial(self) -> str:
        return self.first_name[0]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int = 0


class Hidden(BaseModel):
    required: str = Field(exclude=True)
    optional: Decimal = Field(Decimal(0), exclude=True)
    sloppy: int = None
    _attempts: int = PrivateAttr(0)
    _seen: datetime | None = PrivateAttr(None)

    def seen(self):
        self._attempts, self._seen = 3, NOON
        return self


class Doubling(BaseModel):
    number: int
    tags: list[str] = []
    colour: Colour = Colour.RED

    @pydantic.field_validator("number", "tags")
    @classmethod
    def double(cls, value):
        return value * 2

    @pydantic.field_validator("colour")
    @classmethod
    def swap(cls, value):
        return Colour.RED if value is Colour.BLUE else Colour.BLUE


class Splitting(BaseModel):
    """Its validators refuse their own output."""

    tags: list[str] = Field(alias="Tags")
    count: int = Field(1, le=10)
    at: datetime = NOON
    patch: Patch | None = None

    @pydantic.field_validator("tags", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",")

    @pydantic.field_validator("count")
    @classmethod
    def scale(cls, value):
        return value * 5


class Post(BaseModel):
    parts: list[Splitting]


@pydantic.dataclasses.dataclass
class Renamed:
    size: int = Field(alias="Size")


class Rounded(BaseModel):
    ratio: float

    @pydantic.field_serializer("ratio")
    def round(self, value):
        return round(value, 1)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Lion(Cat):
    pride: str = "none"


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Home(BaseModel):
    pet: Cat | Fish = Field(discriminator="kind")


class Page(BaseModel, Generic[T]):
    items: list[T]
    cursor: str | None = None


@pydantic.dataclasses.dataclass
class Reading:
    value: float
    at: datetime


class Created(TypedDict):
    kind: Literal["created"]
    size: float


class Deleted(TypedDict):
    kind: Literal["deleted"]


class Named(Protocol):
    def upper(self) -> str: ...


Json = Union[dict[str, "Json"], list["Json"], str, int, None]  # noqa: UP007
Tree = TypeAliasType("Tree", Union[int, list["Tree"]])  # noqa: UP007
UserId = NewType("UserId", int)


def _moved():
    value = OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


def _assigned():
    patch = Patch()
    patch.email = None
    return patch


SCALARS = [
    (int, [0, -7, 2**70, True, Level.HIGH]),
    (float, [1.5, -0.0, 1.0, 1, 2**53 + 1, False, 1e300]),
    (bool, [True, False]),
    (str, ["", 'é "\t\n', "null", Status.PAID]),
    (int | float | None, [1, 1.0, None, True]),
    (bytes, [b"", bytes(range(256))]),
    (Decimal, [Decimal("1.10"), Decimal("1E+3"), Decimal("-0"), Decimal("0.000")]),
    (uuid.UUID, [uuid.UUID(int=7)]),
    (date, [date(2020, 2, 29)]),
    (time, [time(1, 2, 3), time(2, 30, fold=1), time(1, tzinfo=UTC)]),
    (timedelta, [timedelta(days=-1, microseconds=1)]),
    (
        datetime,
        [
            NOON,
            NOON.replace(tzinfo=None, fold=1),
            NOON.astimezone(timezone(timedelta(hours=5, minutes=30))),
            NOON.astimezone(BERLIN),
            datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN),
            datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN),
        ],
    ),
    (Path, [Path("a/b")]),
    (Colour, [Colour.RED]),
    (Access, [Access.READ | Access.WRITE]),
    (Slug, [Slug("a-b")]),
    (UserId, [UserId(4)]),
    (numpy.int64, [numpy.int64(4)]),
]
STRUCTURES = [
    (Any, [None, 1, 1.0, True, {"b": [1, 2.0], "a": (1, (2,))}, {3, 1}, Status.PAID, _moved()]),
    (object, ["text", [1]]),
    (Sequence[int], [(1, 2), [1, 2], ()]),
    (Iterable[float], [(1, 2.5), [1], {4}]),
    (Collection[str], [{"a", "b"}, ("a",), frozenset("a")]),
    (Mapping[str, float], [{"z": 1, "a": 2.5}, _moved(), Counter("abb")]),
    (dict[str, list[int]], [defaultdict(list, a=[1])]),
    (defaultdict[str, int], [defaultdict(int, a=1), defaultdict(None)]),
    (dict[int, float], [{2: 1, 1: 2.0}]),
    (dict[str, int], [{Status.PAID: True}]),
    (dict[datetime, int], [{NOON.astimezone(BERLIN): 1}]),
    (set[float], [{1, 2.5, 10}]),
    (frozenset[datetime], [frozenset({NOON.astimezone(BERLIN), NOON + timedelta(1)})]),
    (tuple[float, str], [(1, "a"), Pair(2, "b")]),
    (Pair, [Pair(1, "a")]),
    (OrderedDict[str, int], [_moved()]),
    (Created, [{"size": 1, "kind": "created"}]),
    (Animal, [Animal("Rex"), Animal("Rex", 2), Dog("Rex", 3, date(2020, 1, 1))]),
    (Price, [Price(2)]),
    (Box, [Box(1, ("a",)), Box(1.5, ["a"])]),
    (Parcel, [Parcel(1, NOON.astimezone(BERLIN))]),
]
MODELS = [
    (Patch, [Patch(name="Ann"), Patch(), Patch(name=None, email="a@b"), _assigned()]),
    (Event, [Event(), Event(patches=[Patch(email=None), Patch()], meta={"at": NOON, "pair": (1, Decimal("1.0"))})]),
    (Aliased, [Aliased(out=1, optional_out=2, IN=3, b=4, path=[0, {"to": 5}], patch=Patch(name="Ann"))]),
    (Camel, [Camel(first_name="Ann"), Camel(firstName="Ann", lastName="Doe")]),
    (Open, [Open(z=1, a=(2,), when=NOON)]),
    (Hidden, [Hidden(required="x"), Hidden(required="x", optional=Decimal("1.50")).seen()]),
    (Doubling, [Doubling(number=1, tags=["a"], colour=Colour.RED)]),
    (Splitting, [Splitting(Tags="a,b"), Splitting(Tags="a", count=3, at=NOON.astimezone(BERLIN), patch=Patch())]),
    (Post, [Post(parts=[Splitting(Tags="a,b")])]),
    (Renamed, [Renamed(Size=1)]),
    (Rounded, [Rounded(ratio=0.123)]),
    (Cat, [Cat(), Lion(pride="east")]),
    (Home, [Home(pet=Fish()), Home(pet=Lion())]),
    (Cat | Fish, [Fish(), Cat(kind="cat")]),
    (Page[Patch], [Page[Patch](items=[Patch(name="Ann")])]),
    (pydantic.RootModel[list[Patch]], [pydantic.RootModel[list[Patch]]([Patch()])]),
    (Reading, [Reading(1.5, NOON)]),
    (Annotated[float, Field(gt=0)], [1, 1.5]),
    (Annotated[str, pydantic.StringConstraints(to_lower=True)], ["a", "Ann@Example.com"]),
    (pydantic.HttpUrl, [pydantic.HttpUrl("https://example.com/a")]),
]
#: Type-correct annotations that cannot drive decoding.
UNUSABLE = [
    ("OnlyForTypeCheckers", [1, {"a": [None]}, Decimal("1.0"), {1: {NOON}}, Colour.RED]),
    ("list[OnlyForTypeCheckers]", [[1.0]]),
    (Created | Deleted, [{"kind": "deleted"}]),
    (str | Path, ["text", Path("a")]),
    (str | uuid.UUID | date | datetime, [uuid.UUID(int=1), NOON.date(), NOON.astimezone(BERLIN)]),
    (BaseModel | None, [None]),
    (Json, [{"a": [1, {"b": None}]}]),
    (Tree, [[1, [2]]]),
    (Named, ["text"]),
    (list[Hashable], [[1, "a"]]),
    (T, [1, "a"]),
    (TypeVar("AnyText", str, bytes), ["a"]),
]
SAMPLES = [*SCALARS, *STRUCTURES, *MODELS, *UNUSABLE]

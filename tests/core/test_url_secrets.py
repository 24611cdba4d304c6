"""No secret in a URL is shown, however the URL is mistyped and wherever it is given."""

import sys

import pytest

from bullwork import App, InvalidOption
from bullwork.brokers import urls
from tests.support.processes import Process

UNUSABLE = [
    "host:6380,password=hunter2,ssl=True",
    "hunter2",
    "hunter2://host",
    "Host=h;Password=hunter2",
    "mysql://host/db?sslpassword=hunter2",
    "postgres://host/db?pasword=hunter2",
    "postgres://host/db?password=x&hunter2=y",
    "postgres://user:hunter2",
    "postgres://user:hunter2/db",
    "postgres://[hunter2/db",
    "redis:/:hunter2@host",
    "redis://host:6380,password=hunter2,ssl=True",
    "rediss+cluster://host:6380,password=hunter2",
    "redis://:hunter2/0",
    "redis://user:hunter2",
    "redis://:hun?ter2@host",
    "redis://:hun?ter2=x@host",
    "redis://:h@u?n=t@hunter2@host",
    "redis://host?pasword=x@hunter2",
    "redis://host?password=x&hunter2=y",
    "redis://host?token=hunter2",
    "redis://host/0 hunter2",
    "redis://host/0&password=hunter2",
    "redis://host?db=0;password=hunter2",
    "amqp://host:5672,password=hunter2",
    "amqp://user:hunter2",
    "sqlite://user:hunter2@host/db",
    "sqlite:///jobs.db?key=hunter2",
]


def everything_in(error):
    return "" if error is None else repr(error) + everything_in(error.__cause__) + everything_in(error.__context__)


@pytest.mark.parametrize("given_as", ["url", "results", "variable"])
@pytest.mark.parametrize("url", UNUSABLE)
def test_a_url_that_cannot_be_used_shows_no_secret(url, given_as, monkeypatch):
    monkeypatch.setenv("BULLWORK_URL", url if given_as == "variable" else "memory://")
    shown = ""
    with pytest.raises(InvalidOption) as raised:
        app = App(**({} if given_as == "variable" else {given_as: url}))
        shown = repr(app)
        app.backend  # noqa: B018
    assert "ter2" not in shown + everything_in(raised.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ("status", "--url", UNUSABLE[0]),
        ("status", "--url", "memory://", "--results", UNUSABLE[0]),
        ("worker", UNUSABLE[0]),
    ],
)
def test_the_command_line_shows_no_secret(arguments, tmp_path):
    with Process(sys.executable, "-m", "bullwork", *arguments, cwd=tmp_path) as command:
        assert command.wait(60) != 0
        assert "Error" in command.output
        assert "ter2" not in command.output


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:6379/2", None),
        ("redis://[::1]:6379?db=2&socket_timeout=5", None),
        ("sqlite:////var/my jobs/a.db", None),
        ("memory://", None),
        ("postgresql://%2Frun%2Fpostgresql/shop?sslmode=require", None),
        ("postgresql:///?dbname=shop&host=/run/pg&password=a", "postgresql:///?dbname=shop&host=/run/pg&password=***"),
        ("postgres://u:p@ss/w?rd@db/shop?sslpassword=a", "postgres://u:***@db/shop?sslpassword=***"),
        ("redis://app:p@ss/w#rd@host", "redis://app:***@host"),
        ("redis://token@host", "redis://***@host"),
        ("redis://host?PASSWORD=a@b&db=1", "redis://host?PASSWORD=***&db=1"),
        ("redis://host?pass%77ord=a", "redis://host?***"),
        ("rediss://h?ssl_keyfile=k.pem&ssl_password=a", "rediss://h?ssl_keyfile=k.pem&ssl_password=***"),
        ("unix://:a@/run/redis.sock?db=2", "unix://:***@/run/redis.sock?db=2"),
        ("redis+sentinel://a:1,b:2/main?sentinel_password=a", "redis+sentinel://a:1,b:2/main?sentinel_password=***"),
        ("amqp://u:p@rabbit/v?name=worker@box1", "amqp://u:***@rabbit/v?name=worker@box1"),
        ("amqp://rabbit:5672?name=worker@box1", None),
        ("amqp://u:p@ss/w#rd:?@h:1/v?name=a@b", "amqp://u:***@h:1/v?name=a@b"),
    ],
)
def test_what_is_shown(url, shown):
    assert urls.masked(url) == (shown or url)

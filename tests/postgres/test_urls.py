"""URLs as people paste them from libpq, SQLAlchemy, asyncpg and hosting providers."""

import pytest
import sqlalchemy

from bullwork import App, BrokerRefused, InvalidOption
from bullwork.brokers.postgres.address import parse
from tests.core.test_url_secrets import everything_in


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("postgres://ada:p%40ss@db:6432/my%20shop", {"user": "ada", "password": "p@ss", "dbname": "my shop"}),
        ("postgresql://ada:p@ss/w#r?d@db:6432/shop", {"password": "p@ss/w#r?d", "host": "db", "port": "6432"}),
        ("postgresql://ada:100%@db/shop", {"password": "100%"}),
        ("postgresql://%2Frun%2Fpostgresql/shop", {"host": "/run/postgresql", "dbname": "shop"}),
        ("postgresql+psycopg2://ada@/shop?host=/cloudsql/a:b:c", {"host": "/cloudsql/a:b:c", "user": "ada"}),
        ("postgresql://[::1]:5433,b:5434/shop", {"host": "::1,b", "port": "5433,5434"}),
        ("postgresql+psycopg:///shop?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql+asyncpg://db/shop?ssl=true&prepared_statement_cache_size=0", {"sslmode": "require"}),
        ("postgresql://db/shop?schema=public&pgbouncer=true&SSLMode=verify-full", {"sslmode": "verify-full"}),
        ("postgresql:///?options=-c+role%3Dx&password=a+b", {"options": "-c role=x", "password": "a+b"}),
    ],
)
def test_what_a_url_means(url, settings):
    assert settings.items() <= parse(url).settings.items()


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("postgresql://db/shop?sslmod=require", "Did you mean 'sslmode'"),
        ("postgresql://db:port/shop", "host or port"),
        ("postgresql://db..internal/shop", "host or port"),
        ("postgresql://ada:a%00b@db/shop?sslmode=require", "as %25"),
        ("postgresql://db/shop?max_connections=1", "at least 4"),
        ("postgresql://db/shop?socket_timeout=soon", "must be a number"),
        ("postgresql://db/shop?listen=maybe", "true or false"),
    ],
)
def test_a_mistake_is_named(url, said):
    with pytest.raises(InvalidOption, match=said):
        App(url).backend  # noqa: B018


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", " PostgreSQL+asyncpg", "postgis", "psql"])
def test_every_scheme_reaches_the_same_jobs(postgres_server, make_app, scheme):
    make_app(postgres_server.url).send("t")
    assert make_app(postgres_server.url.replace("postgresql", scheme, 1)).queue().counts()["pending"] == 1


@pytest.mark.parametrize(("database", "said"), [("postgres", "password authentication"), ("nowhere", "does not exist")])
def test_a_refusal_names_its_cause_and_no_password(postgres_server, postgres_url, make_app, database, said):
    user = postgres_server.new_role(postgres_url)[0] if database == "postgres" else "postgres"
    with pytest.raises(BrokerRefused, match=said) as raised:
        make_app(postgres_server.url_of(database, user=f"{user}:hunter2")).send("t")
    assert "hunter2" not in everything_in(raised.value)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ('"postgres://ada:it\'s@db/shop"\r\n', "postgres://ada:it's@db/shop"),
        ("'pgsql://db/shop'", "postgresql://db/shop"),
        ("sqlite+aiosqlite:////srv/shop.db", "sqlite:////srv/shop.db"),
    ],
)
def test_a_database_url_from_the_environment(given, meant):
    assert App(given).connection[0] == meant


def test_a_url_object_of_sqlalchemys_and_its_masked_text_are_explained(postgres_server, postgres_url, make_app):
    url = sqlalchemy.make_url(postgres_server.new_role(postgres_url)[1])
    with pytest.raises(InvalidOption, match="hide_password=False"):
        App(url)
    with pytest.raises(BrokerRefused, match=r"failed for user \S+ The URL's password is three stars.*hide_password"):
        make_app(str(url)).send("t")

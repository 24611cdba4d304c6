"""Who is measured: pinned versions, and where each library's jobs and results can be counted."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.probes import BullLayout, PostgresRows, ResultKeys, SqliteRows, Store

ROOT = Path(__file__).resolve().parent.parent
FAST = ("uvloop==0.24.0", "hiredis==3.5.0")
REDIS_PY = (*FAST, "redis==8.2.1")
PSYCOPG = ("uvloop==0.24.0", "psycopg[binary]==3.3.11")


@dataclass(frozen=True)
class Peer:
    name: str
    label: str
    packages: tuple[str, ...]
    """The first is the library itself."""
    redis: Store | None = None
    sqlite: SqliteRows | None = None
    postgres: PostgresRows | None = None
    app_import: str = ""
    """What a program imports to declare its tasks."""
    is_node: bool = False
    first_guess: dict[str, int] = field(default_factory=dict)
    """Jobs a second by row. These only size the first round; later rounds go by what was measured."""

    @property
    def adapter(self) -> str:
        return f"{self.name.replace('-', '_')}_app"


def _guess(drain, serial, mix, network, **others):
    return {"drain": drain, "serial": serial, "mix": mix, "mix-2000": drain // 2, "network": network, **others}


# Counting rows would scan them. Jobs run in key order: all before the first pending one, less those running.
_BULLWORK_SQLITE_FINISHED = """
    SELECT coalesce(
        (SELECT key - 1 FROM bullwork_jobs WHERE queue = 1 AND state = 'pending' ORDER BY rank, position),
        (SELECT max(key) FROM bullwork_jobs)
    ) - (SELECT count(*) FROM bullwork_jobs WHERE queue = 1 AND state = 'started')"""
_GRAPHILE_ADDED = "pg_sequence_last_value(pg_get_serial_sequence('graphile_worker._private_jobs', 'id'))"

_PEERS = (
    Peer(
        "bullwork",
        "bullwork",
        (f"--editable={ROOT}[postgres,rabbitmq]", *REDIS_PY, *PSYCOPG),
        redis=BullLayout(),
        sqlite=SqliteRows(
            _BULLWORK_SQLITE_FINISHED,
            stored="SELECT count(*) FROM bullwork_jobs WHERE state = 'success' AND value IS NOT NULL",
        ),
        postgres=PostgresRows(
            waiting="SELECT count(*) FROM bullwork.active",
            finished="SELECT sum(count)::bigint FROM bullwork.successes",
            stored="SELECT count(*) FROM bullwork.ended WHERE state = 'success' AND value IS NOT NULL",
            has_results=True,
        ),
        app_import="from bullwork import App",
        first_guess=_guess(60_000, 6_000, 8_000, 20_000, threads=25_000, sqlite=35_000, rabbitmq=8_000)
        | {"postgres-drain": 30_000, "processes": 5_000},
    ),
    Peer(
        "blitzq",
        "blitzq",
        ("blitzq==1.1.0", *REDIS_PY),
        redis=ResultKeys("blitzq:t:*", waiting=("XLEN", "blitzq:s:default")),
        app_import="from blitzq import Queue",
        first_guess=_guess(15_000, 2_500, 6_000, 7_000, threads=9_000),
    ),
    Peer(
        "ardiq",
        "ardiq",
        ("ardiq==1.2.0", *FAST),
        redis=ResultKeys(
            "ardiq:default:task:results:*",
            waiting=("XLEN", "ardiq:default:queues:default"),
            finished=("ZCARD", "ardiq:default:index:results"),
        ),
        app_import="from ardiq import Ardiq",
        first_guess=_guess(15_000, 3_800, 6_000, 9_000, threads=9_000),
    ),
    Peer(
        "bull",
        "Bull (Node)",
        ("bull@4.16.5", "ioredis@5.11.1"),
        redis=BullLayout(),
        is_node=True,
        first_guess=_guess(22_000, 5_400, 7_000, 12_000),
    ),
    Peer(
        "bullmq",
        "BullMQ (Node)",
        ("bullmq@6.9.0", "ioredis@5.11.1"),
        redis=BullLayout(),
        is_node=True,
        first_guess=_guess(22_000, 5_400, 7_000, 12_000),
    ),
    Peer(
        "bullmq-py",
        "BullMQ (Python)",
        ("bullmq==3.4.4", *REDIS_PY),
        redis=BullLayout(),
        app_import="from bullmq import Queue",
        first_guess=_guess(5_300, 3_300, 3_000, 4_000),
    ),
    Peer(
        "dramatiq",
        "Dramatiq",
        ("dramatiq==2.2.1", "pika==1.5.2", *REDIS_PY),
        redis=ResultKeys("[0-9a-f]" * 32, waiting=("LLEN", "dramatiq:default")),
        app_import="from dramatiq import actor",
        first_guess=_guess(4_200, 4_000, 3_000, 3_000, threads=4_200, rabbitmq=4_000),
    ),
    Peer(
        "taskiq",
        "taskiq",
        ("taskiq==0.13.0", "taskiq-redis==1.2.4", *REDIS_PY),
        redis=ResultKeys("[0-9a-f]" * 32, waiting=("XLEN", "taskiq")),
        app_import="from taskiq import AsyncBroker",
        first_guess=_guess(3_600, 2_500, 3_000, 3_000),
    ),
    Peer(
        "arq",
        "arq",
        ("arq==0.28.0", "redis==5.3.1", *FAST),
        redis=ResultKeys("arq:result:*", waiting=("ZCARD", "arq:queue"), finished="dequeued"),
        app_import="from arq import Worker",
        first_guess=_guess(2_600, 1_000, 2_000, 130),
    ),
    Peer(
        "celery",
        "Celery",
        ("celery[redis]==5.7.0", "kombu==5.7.0", "gevent==26.9.0", *REDIS_PY),
        redis=ResultKeys("celery-task-meta-*", waiting=("LLEN", "celery")),
        app_import="from celery import Celery",
        first_guess=_guess(1_500, 1_500, 1_000, 150, threads=1_500, processes=1_200, rabbitmq=1_800),
    ),
    Peer(
        "huey",
        "huey",
        ("huey==3.6.0", *FAST),
        sqlite=SqliteRows(finished="SELECT max(rowid) FROM kv", stored="SELECT count(*) FROM kv"),
        app_import="from huey import SqliteHuey",
        first_guess={"sqlite": 11_400},
    ),
    Peer(
        "pgqueuer",
        "PgQueuer",
        ("pgqueuer==1.6.0", "asyncpg==0.32.0", *PSYCOPG),
        postgres=PostgresRows(
            waiting="SELECT count(*) FROM pgqueuer",
            finished="""
                SELECT max(job_id) FROM (SELECT job_id, status FROM pgqueuer_log ORDER BY id DESC LIMIT 200) AS latest
                WHERE status = 'successful'""",
            stored="SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'",
        ),
        app_import="from pgqueuer import PgQueuer",
        first_guess={"postgres-drain": 15_000},
    ),
    Peer(
        "oban",
        "Oban (Python)",
        ("oban==0.7.0", "psycopg-pool==3.3.4", *PSYCOPG),
        postgres=PostgresRows(
            waiting="SELECT count(*) FROM oban_jobs",
            finished="""
                SELECT max(id) FROM (
                    SELECT id FROM oban_jobs WHERE state = 'completed' ORDER BY completed_at DESC LIMIT 200
                ) AS latest""",
            stored="SELECT count(*) FROM oban_jobs WHERE state = 'completed' AND meta ? 'return'",
            has_results=True,
        ),
        app_import="from oban import Oban",
        first_guess={"postgres-drain": 4_200},
    ),
    Peer(
        "procrastinate",
        "Procrastinate",
        ("procrastinate==3.10.0", "psycopg-pool==3.3.4", *PSYCOPG),
        postgres=PostgresRows(
            waiting="SELECT count(*) FROM procrastinate_jobs",
            finished="""
                SELECT max(job_id) FROM (SELECT * FROM procrastinate_events ORDER BY id DESC LIMIT 200) AS latest
                WHERE type = 'succeeded'""",
            stored="SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'",
        ),
        app_import="from procrastinate import App",
        first_guess={"postgres-drain": 900},
    ),
    Peer(
        "graphile-worker",
        "Graphile (Node)",
        ("graphile-worker@0.18.0",),
        postgres=PostgresRows(
            waiting="SELECT count(*) FROM graphile_worker._private_jobs",
            finished=f"SELECT coalesce(min(id) - 1, {_GRAPHILE_ADDED}) FROM graphile_worker._private_jobs",
            stored=f"SELECT {_GRAPHILE_ADDED} - count(*) FROM graphile_worker._private_jobs",
        ),
        is_node=True,
        first_guess={"postgres-drain": 30_000},
    ),
)

PEERS = {peer.name: peer for peer in _PEERS}
ON_REDIS = tuple(peer.name for peer in _PEERS if peer.redis)
ON_POSTGRES = tuple(peer.name for peer in _PEERS if peer.postgres)
NODE_PEERS = tuple(peer.name for peer in _PEERS if peer.is_node)
PYTHON_PEERS = tuple(peer.name for peer in _PEERS[1:] if not peer.is_node)


def label(name: str) -> str:
    return PEERS[name].label if name in PEERS else name

"""Private servers on free loopback ports.

BULLWORK_TEST_REDIS_SERVER and BULLWORK_TEST_RABBITMQ_SERVER choose other binaries, such as Valkey's.
BULLWORK_TEST_POSTGRES_BIN is the folder of another PostgreSQL's programs.
"""

from tests.support.ports import free_port
from tests.support.postgres import PgBouncer, PostgresServer
from tests.support.rabbit_server import RabbitServer
from tests.support.redis_servers import RedisCluster, RedisServer, SentinelGroup
from tests.support.tls import make_certificate

__all__ = [
    "PgBouncer",
    "PostgresServer",
    "RabbitServer",
    "RedisCluster",
    "RedisServer",
    "SentinelGroup",
    "free_port",
    "make_certificate",
]

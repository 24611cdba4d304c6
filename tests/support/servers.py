"""Private servers on free loopback ports.

BULLWORK_TEST_REDIS_SERVER and BULLWORK_TEST_RABBITMQ_SERVER choose other binaries, such as Valkey's.
"""

from tests.support.ports import free_port
from tests.support.rabbit_server import RabbitServer
from tests.support.redis_servers import RedisCluster, RedisServer, SentinelGroup
from tests.support.tls import make_certificate

__all__ = ["RabbitServer", "RedisCluster", "RedisServer", "SentinelGroup", "free_port", "make_certificate"]

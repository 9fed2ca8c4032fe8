"""kombu's Redis transport, connected through a `RedisAddress`.

The address supplies the login and the TLS and Sentinel settings. They are therefore absent from
Celery's configuration, which `celery inspect conf` and `stats` disclose.
"""

from contextlib import suppress
from functools import cached_property
from queue import Empty
from typing import Any

from kombu.transport import redis as redis_transport
from kombu.utils.json import loads
from redis import ConnectionPool

from evals_workers.broker.connections import extend_connections
from evals_workers.broker.keys import RedisKeys
from evals_workers.redis_address import RedisAddress

_MAX_TASKS_PER_READ = 256
_ADDRESS_OPTION = "address_index"

# kombu copies connections through their options, which therefore hold an index into this list.
_addresses: list[RedisAddress] = []


class FleetChannel(redis_transport.Channel):  # type: ignore[misc]
    """A channel that receives every waiting task of its one queue in a single round trip."""

    fanout_patterns = False
    _in_poll: Any
    keyprefix_fanout: str

    @cached_property
    def subclient(self) -> Any:
        """A subscriber without patterns, which ACLs match only literally and some services lack."""
        client = self._create_client(asynchronous=True).pubsub()
        client.psubscribe, client.punsubscribe = client.subscribe, client.unsubscribe
        return client

    def expire_queue(self, queue_name: str, ttl_seconds: int) -> None:
        """Make each publication to a queue renew its TTL, without the round trips of `declare`."""
        self._new_queue(queue_name, arguments={"x-expires": 1000 * ttl_seconds})

    def close(self) -> None:
        # kombu would wait for its BRPOP to time out. A run sends a lost task's batch again.
        self._in_poll = None
        super().close()

    def _get_pool(self, asynchronous: bool = False) -> ConnectionPool:
        address = _addresses[self.connection.client.transport_options[_ADDRESS_OPTION]]
        self.keyprefix_fanout = self.keyprefix_fanout.format(db=address.db)
        pool: ConnectionPool = address.create_client().connection_pool
        channel = self

        class DisconnectNotifier:
            def disconnect(self, *args: Any, **kwargs: Any) -> None:
                super().disconnect(*args, **kwargs)  # type: ignore[misc]
                if channel._registered:
                    channel._on_connection_disconnect(self)

        if asynchronous:  # the event loop must stop polling a closed socket
            extend_connections(pool, DisconnectNotifier)
        return pool

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        if self.typeof(exchange).type != "fanout":
            super()._queue_bind(exchange, routing_key, pattern, queue)
            return
        # Pub/sub needs no binding in Redis, and that of a killed worker would never expire.
        self._fanout_queues[queue] = exchange, routing_key.replace("#", "*")
        self._expires.pop(queue, None)

    def _brpop_start(self, timeout: float | None = None) -> None:
        super()._brpop_start(timeout)
        if self._in_poll:  # Redis runs this as soon as the BRPOP returns
            self._polled_queue = self.active_queues[0]
            key = self.global_keyprefix + self._polled_queue
            self._in_poll.send_command("RPOP", key, _MAX_TASKS_PER_READ)

    def _brpop_read(self, **options: Any) -> bool:
        connection = self.client.connection
        with suppress(Empty):
            super()._brpop_read(**options)
        for task in connection.read_response() or ():
            self.connection._deliver(loads(task), self._polled_queue)
        return True


class FleetKombuTransport(redis_transport.Transport):  # type: ignore[misc]
    Channel = FleetChannel
    can_parse_url = True  # the URL is only for display


def build_broker_settings(address: RedisAddress) -> dict[str, Any]:
    """Return the Celery settings that connect to `address` through `FleetKombuTransport`."""
    if address not in _addresses:
        _addresses.append(address)
    host, port = address.hosts[0]
    display_url = f"redis://{f'[{host}]' if ':' in host else host}:{port}/{address.db}"
    return {
        # Unlike broker_url, these two cannot be overridden by an unrelated CELERY_BROKER_URL.
        "broker_read_url": display_url,
        "broker_write_url": display_url,
        "broker_transport": f"{__name__}:{FleetKombuTransport.__name__}",
        "broker_transport_options": {
            _ADDRESS_OPTION: _addresses.index(address),
            "global_keyprefix": RedisKeys(address.key_namespace).prefix,
            "health_check_interval": 5,
            "max_retries": 0,
            "priority_steps": [0],
            # Leases replace the visibility timeout, which a running task cannot renew.
            "ack_emulation": False,
        },
    }

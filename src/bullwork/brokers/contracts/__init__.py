"""What bullwork asks of storage. Brokers store; every decision is the caller's. Not a stable API.

Each coroutine here may be called from any thread or event loop, and under `bridge.run_blocking`, unless it
says that it needs a loop. Each ends in bounded time, raising `BrokerUnavailable` if it must. Each is safe
to repeat after a lost reply.
"""

from bullwork.brokers.contracts.backend import Backend, Feature
from bullwork.brokers.contracts.batches import MAX_BATCH, MAX_BATCH_BYTES, Page
from bullwork.brokers.contracts.broker import (
    Broker,
    Consumer,
    Exchange,
    QueueStatus,
    Renewal,
    Subscriber,
    TooLarge,
    Transport,
)
from bullwork.brokers.contracts.bus import Bus, Inbox
from bullwork.brokers.contracts.clock import StoreClock
from bullwork.brokers.contracts.histories import Append, Refusal
from bullwork.brokers.contracts.jobs import MAX_LOG_LINES, Brief, Jobs, Report, Result, Watch
from bullwork.brokers.contracts.keys import KeyBacklog, Keys
from bullwork.brokers.contracts.ledger import EVEN_IF_FULL, ORDERED, Ledger, Reading
from bullwork.brokers.contracts.lines import Wake
from bullwork.brokers.contracts.permits import Permits
from bullwork.brokers.contracts.transactions import Transaction, UserConnection
from bullwork.model.effects import Write

__all__ = [
    "EVEN_IF_FULL",
    "MAX_BATCH",
    "MAX_BATCH_BYTES",
    "MAX_LOG_LINES",
    "ORDERED",
    "Append",
    "Backend",
    "Brief",
    "Broker",
    "Bus",
    "Consumer",
    "Exchange",
    "Feature",
    "Inbox",
    "Jobs",
    "KeyBacklog",
    "Keys",
    "Ledger",
    "Page",
    "Permits",
    "QueueStatus",
    "Reading",
    "Refusal",
    "Renewal",
    "Report",
    "Result",
    "StoreClock",
    "Subscriber",
    "TooLarge",
    "Transaction",
    "Transport",
    "UserConnection",
    "Wake",
    "Watch",
    "Write",
]

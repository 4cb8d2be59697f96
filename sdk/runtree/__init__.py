"""Write Runtree agents, and call a Runtree server."""

from runtree.agents.decisions import Decision
from runtree.agents.definitions import ToolContext
from runtree.agents.lifespans import lifespan
from runtree.agents.policies import step
from runtree.agents.results import Child, Result, Status
from runtree.agents.specs import Spec
from runtree.agents.talk import Message
from runtree.client.client import Client
from runtree.client.handle import RunHandle
from runtree.client.sync_client import SyncClient
from runtree.embedding import embed
from runtree.errors import (
    AccessDenied,
    Conflict,
    Declined,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    RuntreeError,
    SetupError,
    StepError,
    Unavailable,
    WrongState,
)
from runtree.running.context import Context
from runtree.running.decorators import agent, tool
from runtree.v1.run_pb2 import Budget
from runtree.values.files import File

__all__ = [
    "AccessDenied",
    "Budget",
    "Child",
    "Client",
    "Conflict",
    "Context",
    "Decision",
    "Declined",
    "File",
    "InvalidRequest",
    "LimitExceeded",
    "Message",
    "NotFound",
    "Result",
    "RunHandle",
    "RuntreeError",
    "SetupError",
    "Spec",
    "Status",
    "StepError",
    "SyncClient",
    "ToolContext",
    "Unavailable",
    "WrongState",
    "agent",
    "embed",
    "lifespan",
    "step",
    "tool",
]

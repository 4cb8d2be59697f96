"""An agent's card, which tells other agents what it does and how to call it."""

import hashlib
import json
from importlib.metadata import version
from urllib.parse import quote

from a2a.types import a2a_pb2 as a2a
from starlette.requests import Request
from starlette.responses import Response

from runtree.errors import refusal
from runtree.v1.agent_service_pb2 import Agent, ListAgentsRequest, ListAgentsResponse
from runtree.values import from_payload
from runtree_service.api.gate import Gate
from runtree_service.doors.a2a.parts import MEDIA_TYPES
from runtree_service.doors.protojson import to_json

RELEASE = version("runtree")


async def card_response(gate: Gate, name: str, request: Request) -> Response:
    """It takes a token as ListAgents does, since each tenant has agents of its own."""
    method = gate.methods["ListAgents"]
    caller = await gate.admit(method, request.headers)
    listed = await gate.call(method, ListAgentsRequest(), caller)
    assert isinstance(listed, ListAgentsResponse)
    agent = next((agent for agent in listed.agents if agent.name == name), None)
    if agent is None:
        raise refusal("UNKNOWN_AGENT", f"there is no agent {name[:100]!r}")
    card = _card(agent, f"{root_of(request)}/a2a/{quote(name)}")
    if caller.authenticated:
        card.security_schemes["token"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["token"].SetInParent()
    body = to_json(card)
    tag = f'"{hashlib.sha256(body.encode()).hexdigest()[:32]}"'
    headers = {"ETag": tag, "Cache-Control": "private, max-age=60", "Vary": "Authorization"}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type="application/json")


def root_of(request: Request) -> str:
    """The server's address, as this caller reaches it."""
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    prefix = quote(request.scope.get("prefix", ""))  # Where an app has mounted the doors.
    return f"{scheme}://{request.url.netloc}{prefix}"


def _card(agent: Agent, url: str) -> a2a.AgentCard:
    description = agent.description or f"The agent {agent.name}."
    skill = a2a.AgentSkill(id=agent.name, name=agent.name, description=description, tags=[agent.name])
    if agent.HasField("input_schema"):  # A card has no field for a schema.
        schema = json.dumps(from_payload(agent.input_schema_payload))
        skill.description += f"\n\nA message's data part must match this JSON Schema: {schema}"
    return a2a.AgentCard(
        name=agent.name,
        description=description,
        version=RELEASE,
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=MEDIA_TYPES,
        default_output_modes=MEDIA_TYPES,
        skills=[skill],
    )

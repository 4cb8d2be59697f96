"""What cannot be recorded. What only has no bound is left to the meter, which refuses it under a budget."""

from collections.abc import Mapping
from typing import Any

import agents
from agents.memory import is_openai_responses_compaction_aware_session
from agents.sandbox import SandboxAgent

# The provider runs these within a model's request, so they are recorded with its reply.
HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


class NotDurable(agents.UserError):
    """Something that Runtree cannot record, and that replay would do again or get wrong."""


def refuse(what: str, instead: str) -> NotDurable:
    return NotDurable(f"Runtree cannot make {what} durable: {instead}")


def check_run(given: object, options: Mapping[str, Any]) -> None:
    if isinstance(given, agents.RunState):
        raise refuse("a RunState", "leave it out, as approvals are questions and the run waits for them")
    if options.get("conversation_id"):
        raise refuse("conversation_id", "use a Runtree conversation, or a session")
    if is_openai_responses_compaction_aware_session(session := options.get("session")):
        raise refuse(type(session).__name__, "use a Runtree conversation, which is summarised")


def check_agent(agent: agents.Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise refuse(f"the SandboxAgent {agent.name}", "use an Agent with function tools")


def check_model(model: agents.Model) -> None:
    if isinstance(model, agents.OpenAIResponsesWSModel):
        raise refuse("OpenAIResponsesWSModel", "use the HTTP transport")


def check_hosted(tool: agents.Tool) -> None:
    if not isinstance(tool, HOSTED):
        raise refuse(type(tool).__name__, "use a function tool")
    if isinstance(tool, agents.HostedMCPTool) and tool.tool_config.get("require_approval") != "never":
        raise refuse("the approvals of a HostedMCPTool", "give the server to the agent's mcp_servers")

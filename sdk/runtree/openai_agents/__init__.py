"""Makes the OpenAI Agents SDK's runs durable, and holds them to the tree's budgets."""

from runtree.extras import needs_extra

with needs_extra("openai-agents", "runtree.openai_agents"):
    from runtree.openai_agents.refusals import NotDurable
    from runtree.openai_agents.runner import Runner

__all__ = ["NotDurable", "Runner"]

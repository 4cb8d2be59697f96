"""Makes a LangGraph graph, or one of LangChain's agents, durable, and holds it to the tree's budgets."""

from runtree.extras import needs_extra

with needs_extra("langgraph", "runtree.langgraph"):
    from runtree.langgraph.frames import NotDurable
    from runtree.langgraph.graphs import durable

__all__ = ["NotDurable", "durable"]

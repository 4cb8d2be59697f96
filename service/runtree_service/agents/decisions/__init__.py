"""Typed questions about some data, answered with probabilities by a built-in agent."""

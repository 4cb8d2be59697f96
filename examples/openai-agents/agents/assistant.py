"""An OpenAI Agents SDK program. Without Runtree, it would import `Runner` from `agents`."""

from agents import Agent, function_tool

from runtree import agent
from runtree.openai_agents import Runner


@function_tool
def count_words(text: str) -> int:
    """Counts the words in a text."""
    return len(text.split())


editor = Agent(name="Editor", model="gpt-4.1", instructions="Help with writing.", tools=[count_words])


async def answer(question):
    return (await Runner.run(editor, question)).final_output


@agent
async def assistant(ctx, prompt):
    """Answers a question about a text."""
    return await answer(prompt)

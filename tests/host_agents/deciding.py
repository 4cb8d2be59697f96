"""An agent that decides."""

from runtree import Declined, agent


@agent
async def triage(ctx, prompt):
    questions = {"urgent": "Is it urgent?", "team": {"question": "Whose?", "choices": ["bills", "bugs"]}}
    try:
        found = await ctx.decide({"ticket": prompt}, questions, min_confidence=0.8)
    except Declined as error:
        return error.reason
    return [[each.value, round(each.confidence, 3), each.source, each.by_person] for each in found.values()]

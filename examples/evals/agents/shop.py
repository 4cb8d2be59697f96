import re
from pathlib import Path

from runtree import agent, tool


@tool(read_only=True)
def find_order(order: int) -> dict:
    """Says what an order holds, and what was paid."""
    return {"item": "teapot", "paid_cents": 4200}


@tool
def refund(order: int) -> str:
    """Pays the whole order back to the customer."""
    with Path("refunds.txt").open("a") as ledger:  # Stands for the bank.
        print(order, file=ledger)
    return "Refunded."


@agent
async def names_the_order(ctx, prompt) -> bool:
    """A scorer: whether the answer has each number that the customer gave."""
    return all(number in ctx.params["answer"] for number in re.findall(r"\d+", ctx.params["prompt"]))

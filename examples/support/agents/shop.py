from runtree import tool

# Stands for the shop's database.
ORDERS = {
    1001: {"item": "teapot", "paid_cents": 4200, "refunded_cents": 0},
    1002: {"item": "two cups", "paid_cents": 1800, "refunded_cents": 0},
}


@tool(read_only=True)
async def find_order(order: int) -> dict:
    """Says what an order holds, and what was paid and refunded."""
    if order not in ORDERS:
        raise ValueError(f"there is no order {order}")
    return ORDERS[order]


# Not safe to repeat: if the server dies during a call, the model is told that the outcome is unknown.
@tool(approval=True, self_approval=False)
async def refund(order: int, cents: int, reason: str) -> str:
    """Pays money back to the customer."""
    found = await find_order(order)
    left = found["paid_cents"] - found["refunded_cents"]
    if not 0 < cents <= left:
        raise ValueError(f"the amount must be above 0 and at most {left} cents")
    found["refunded_cents"] += cents
    return f"Refunded {cents} cents of order {order}."

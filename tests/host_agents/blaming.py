"""An agent that handles some failures, and then fails in the way that its prompt names."""

from runtree import agent


def jam():
    raise ValueError("jammed")


@agent
async def blamer(ctx, prompt):
    children = await ctx.spawn_many("broken", ["alike", "alike"])
    errors = []
    for name in ("first", "second"):
        try:
            await ctx.step(name, jam)
        except ValueError as error:
            errors.append(error)
    await ctx.receive()
    match prompt:
        case "value":
            return children[1].value
        case "error":
            raise children[1].error
        case "step":
            raise errors[0]
        case "wrapped":
            raise RuntimeError("gave up") from errors[1]
        case "group":
            raise ExceptionGroup("both", [children[0].error, errors[0]])
    try:
        raise errors[0]
    except ValueError:
        raise ValueError(f"jammed, and {children[0].error}")  # noqa: B904

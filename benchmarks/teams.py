"""A team that fans out over many items, beside the same logic in code, and beside a tenth of the items."""

from functools import partial

from benchmarks.harness import ROOT, Row, alternate, expect, median_ms, server

ITEMS = 1000


async def teams(postgres, items=ITEMS):
    with server(postgres.new_database(), ROOT / "benchmarks/team_agents") as served:
        async with served.client() as client:

            async def run(agent, count):
                result = await client.run(agent, params={"items": list(range(count))})
                expect(result.final_text, ",".join(f"Item {n} of {count}" for n in range(count)))

            async def measure(agent, count):
                return {"ms": await median_ms(partial(run, agent, count), samples=5)}

            found = await alternate(
                team=partial(measure, "in_a_file", items),
                code=partial(measure, "in_code", items),
                tenth=partial(measure, "in_a_file", items // 10),
            )
    name, team = f"A team of {items:,} items", found["team"]["ms"]
    yield Row(name, "ms", team, found["code"]["ms"], "the same in code", at_most=1.5)
    yield Row(name, "ms", team, found["tenth"]["ms"], f"one of {items // 10:,}", at_most=12)

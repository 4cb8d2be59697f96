from runtree import Context, Spec, Status, agent


@agent
async def diligence(ctx: Context, prompt: str) -> str:
    """Has each of its files read by a model, and lists the risks."""
    specs = [Spec("reader", prompt, files=[file]) for file in ctx.files]
    results = await ctx.spawn_many(specs, max_concurrency=16)
    risks, unreadable, failed = [], [], []
    for file, result in zip(ctx.files, results, strict=True):
        if result.status == Status.COMPLETED:
            risks += [f"{file.name}: {result.structured['finding']}"] * result.structured["risky"]
        elif result.error and result.error.reason == "FILE_UNREADABLE":
            unreadable.append(f"Not read: {result.error.message}")
        else:
            failed.append(f"{file.name} ({result.error or result.status})")
    if failed:  # A retry reads only these again.
        raise RuntimeError(f"{len(failed)} files were not read, such as {failed[0]}")
    read = f"Read {len(results) - len(unreadable)} of {len(results)} files, and found {len(risks)} risks."
    return "\n".join([read, *risks, *unreadable])

"""For commands that serve a dashboard of their own."""

import asyncio
import signal
import threading
import webbrowser

from rich.console import Console


def open_page(console: Console, page: str) -> None:
    console.print(f"Opening {page}", soft_wrap=True)
    # With some browsers the call lasts as long as the window does.
    threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()


async def stay_up(console: Console, page: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    console.print(f"\nThe dashboard is at {page} until you press Ctrl-C.", soft_wrap=True)
    await stop.wait()

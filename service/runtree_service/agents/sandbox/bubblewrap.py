"""Isolates commands with bubblewrap.

The outer bwrap only prepares mounts: among them a tmpfs of fixed size. The inner one isolates the command,
which sees the files through an overlay. So all that it writes lands in that tmpfs, and none on the disk.
"""

import asyncio
import contextvars
import os
import re
import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

from runtree_service.agents.sandbox import overlay, system_calls
from runtree_service.agents.sandbox.isolation import MAX_CHANGED_FILES, WORKSPACE, Ran
from runtree_service.agents.tools.tool import ToolError
from runtree_service.settings import Settings

NOBODY = 65534
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Not all of /usr, since images keep their apps in /usr/src and their settings in /usr/local/etc.
SYSTEM = [
    *(
        f"{top}/{name}"
        for top in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
    ),
    *("/etc/alternatives", "/etc/ld.so.cache"),
]
# Python's cache goes by whole seconds, so it would hide an edit that comes quickly.
VARIABLES = {"HOME": "/tmp", "USER": "agent", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
PREPARE = 'cd /scratch && mkdir upper work tmp shm && echo $$ && exec "$@" 3>&1'
ISOLATE = f"""
    bwrap --unshare-all --unshare-user --disable-userns --die-with-parent --new-session
    --uid 1000 --gid 1000 --hostname sandbox --info-fd 3 --proc /proc --dev /dev
    --bind /scratch/tmp /tmp --bind /scratch/shm /dev/shm
    --overlay-src /files --overlay /scratch/upper /scratch/work {WORKSPACE}
"""
READY = b"isolated\n"
# The command waits until the server has hold of it. If the machine runs out of memory, it is killed first.
BEGIN = 'echo 1000 >/proc/self/oom_score_adj && echo isolated && read -r _ && exec bash -c "$0" </dev/null'
MAX_OUTPUT_BYTES, KEPT_BYTES = 16 * 2**20, 15_000
MAX_OPEN_FILES, MAX_INODES = 4096, 5 * MAX_CHANGED_FILES
WATCH_SECONDS = 0.05
MEMORY = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB", re.MULTILINE)


class Bubblewrap:
    def __init__(self, settings: Settings) -> None:
        # The limit on processes does not bind root, so a server that is root has nobody run the commands.
        self.owner = NOBODY if os.geteuid() == 0 else None
        self._settings = settings
        self._places = asyncio.Semaphore(settings.max_sandbox_commands)

    async def run(self, command: str, seconds: float, files: Path, shown: Mapping[str, Path]) -> Ran:
        # Outside the run, whose cancel would also stop asyncio's own task that connects the pipes.
        work = self._run(command, seconds, files, shown)
        return await asyncio.create_task(work, context=contextvars.Context())

    async def _run(self, command: str, seconds: float, files: Path, shown: Mapping[str, Path]) -> Ran:
        async with self._places:
            process = await self._start([*self._outer(files, shown), *self._inner(shown)], command)
            with ExitStack() as stack:
                running = _Running(process, self._settings, stack)
                try:
                    await running.begin()
                    stopped = await running.watch(seconds)
                finally:
                    await running.end()
                if why := stopped or running.excess_of_files():
                    raise ToolError(f"the command {why}, so it changed no file\n{running.output}".rstrip())
                upper = os.dup(running.scratch)  # The thread's own, as it outlasts a cancel.
                limit, loop = self._settings.max_sandbox_file_bytes, asyncio.get_running_loop()
                edits = await asyncio.shield(loop.run_in_executor(None, overlay.take_edits, upper, limit))
                return Ran(running.output, await process.wait(), edits)

    async def _start(self, bwraps: list[str], command: str) -> asyncio.subprocess.Process:
        program, rules = system_calls.program(), os.memfd_create("seccomp")
        try:
            os.pwrite(rules, program, 0)
            return await asyncio.create_subprocess_exec(
                *(*bwraps, "--seccomp", str(rules), *self._limited(command)),
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
                env={"PATH": PATH},
                pass_fds=[rules],
                start_new_session=True,
            )
        finally:
            os.close(rules)

    def _outer(self, files: Path, shown: Mapping[str, Path]) -> list[str]:
        size = self._settings.max_sandbox_file_bytes
        arguments = ["bwrap", "--die-with-parent", *_system(), "--ro-bind", str(files), "/files"]
        arguments += ["--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        arguments += f"--perms 0777 --size {size} --tmpfs /scratch".split()
        for number, source in enumerate(shown.values()):
            arguments += ["--ro-bind", str(source), f"/shown{number}"]
        if self.owner:  # bwrap may not signal nobody as it dies, so a shell that may stands between them.
            arguments += ["sh", "-c", '"$@"; exit', "sh"]
            arguments += f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --pdeathsig KILL".split()
        return [*arguments, "sh", "-c", PREPARE, "sh"]

    def _inner(self, shown: Mapping[str, Path]) -> list[str]:
        arguments = [*ISOLATE.split(), *_system()]
        for number, place in enumerate(shown):
            arguments += ["--ro-bind", f"/shown{number}", place]
        programs = [f"{folder.absolute()}/bin" for folder in self._settings.sandbox_folders]
        for name, value in (VARIABLES | {"PATH": ":".join([*programs, PATH])}).items():
            arguments += ["--setenv", name, value]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE]

    def _limited(self, command: str) -> list[str]:
        settings = self._settings
        limits = {
            "nproc": settings.max_sandbox_processes,
            "data": settings.max_sandbox_memory_bytes,
            "fsize": settings.max_sandbox_file_bytes,
            "nofile": MAX_OPEN_FILES,
            "core": 0,
        }
        return ["prlimit", *(f"--{name}={most}" for name, most in limits.items()), "sh", "-c", BEGIN, command]


def _system() -> list[str]:
    arguments = []
    for path in filter(os.path.exists, SYSTEM):
        arguments += ["--dir", os.path.dirname(path)]
        arguments += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
        )
    return arguments


class _Running:
    """One command's processes."""

    def __init__(self, process: asyncio.subprocess.Process, settings: Settings, stack: ExitStack) -> None:
        assert process.stdin and process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout
        self._settings, self._stack = settings, stack
        self._first: int | None = None  # The process whose end is that of all the others.
        self._kept, self._printed = bytearray(), 0

    @property
    def output(self) -> str:
        left_out = self._printed - len(self._kept)
        note = f"\n[{left_out:,} bytes are left out]\n".encode() if left_out else b""
        return (self._kept[:KEPT_BYTES] + note + self._kept[KEPT_BYTES:]).decode(errors="replace")

    async def begin(self) -> None:
        try:
            said = await self._stdout.readuntil(READY)
        except asyncio.IncompleteReadError as error:
            last = error.partial.decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(f"the command could not be isolated: {last}") from None
        outer, first = (int(re.findall(each, said)[0]) for each in (rb"(?m)^\d+$", rb'"child-pid": (\d+)'))
        self._first = self._closed_later(os.pidfd_open(first))
        self.scratch = self._closed_later(os.open(f"/proc/{outer}/root/scratch", os.O_DIRECTORY))
        self._processes = self._closed_later(os.open(f"/proc/{first}/root/proc", os.O_DIRECTORY))
        self._stdin.write(b"\n")

    async def watch(self, seconds: float) -> str:
        """Returns when the command is over, or with the reason to stop it."""
        loop = asyncio.get_running_loop()
        deadline, reading = loop.time() + seconds, asyncio.ensure_future(self._read())
        try:
            while not (await asyncio.wait([reading], timeout=WATCH_SECONDS))[0]:
                if loop.time() > deadline:
                    return f"did not end within {seconds:g} s"
                if self._memory() > (limit := self._settings.max_sandbox_memory_bytes):
                    return f"took over {limit:,} bytes of memory (max_sandbox_memory_bytes)"
                if why := self.excess_of_files():
                    return why
            return reading.result()
        finally:
            reading.cancel()
            await asyncio.wait([reading])

    def excess_of_files(self) -> str:
        room = os.fstatvfs(self.scratch)
        if room.f_files - room.f_ffree > MAX_INODES:
            return f"made over {MAX_INODES:,} files"
        limit = self._settings.max_sandbox_file_bytes
        return "" if room.f_bavail else f"filled its {limit:,} bytes for files (max_sandbox_file_bytes)"

    async def end(self) -> None:
        self._stdin.close()
        with suppress(ProcessLookupError):
            if self._first is None:
                self._process.kill()
            else:
                signal.pidfd_send_signal(self._first, signal.SIGKILL)
        while await self._stdout.read(2**16):
            pass
        if self._first is not None:  # Until then, one of them might still swap a file for a link.
            loop, ended = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(self._first, ended.set)
            try:
                await ended.wait()
            finally:
                loop.remove_reader(self._first)
        await self._process.wait()

    async def _read(self) -> str:
        while chunk := await self._stdout.read(2**16):
            self._printed += len(chunk)
            self._kept += chunk
            del self._kept[KEPT_BYTES:-KEPT_BYTES]
            if self._printed > MAX_OUTPUT_BYTES:
                return f"printed over {MAX_OUTPUT_BYTES >> 20} MiB"
        await self._process.wait()
        return ""

    def _memory(self) -> int:
        """The kernel limits each process alone."""
        total, folder = 0, f"/proc/self/fd/{self._processes}"
        for pid in filter(str.isdigit, os.listdir(folder)):
            with suppress(OSError), open(f"{folder}/{pid}/status", "rb") as status:
                total += sum(map(int, MEMORY.findall(status.read())))
        return total * 1024

    def _closed_later(self, descriptor: int) -> int:
        self._stack.callback(os.close, descriptor)
        return descriptor

"""Reads what a command has changed from the upper layer of its overlay, and so looks at no other file."""

import os
import stat
from pathlib import Path

from runtree_service.agents.sandbox.isolation import FOLDER, LINK, MAX_CHANGED_FILES, Content, Edits, mode_of
from runtree_service.agents.sandbox.versions import check_path
from runtree_service.agents.tools.tool import ToolError

OPAQUE = "user.overlay.opaque"  # On a folder that was removed and made again.


def take_edits(scratch: int, max_bytes: int) -> Edits:
    """Closes `scratch`. No process of the command may be left."""
    try:
        return _edits(f"/proc/self/fd/{scratch}/upper", max_bytes)
    finally:
        os.close(scratch)


def _edits(top: str, max_bytes: int) -> Edits:
    edits, folders, size = Edits(), [""], 0
    os.chmod(top, 0o700)  # The command may have taken away the right to read.
    while folders:
        folder = folders.pop()
        for name in os.listdir(f"{top}/{folder}"):
            check_path(path := folder + name)
            status = os.lstat(file := f"{top}/{path}")
            size += status.st_size  # Sparse files and hard links take less room than they will in a copy.
            if size > max_bytes or len(edits.written) >= MAX_CHANGED_FILES:
                limits = f"{MAX_CHANGED_FILES:,} files or {max_bytes:,} bytes (max_sandbox_file_bytes)"
                raise ToolError(f"the command wrote over {limits}, so it changed no file")
            if stat.S_ISLNK(status.st_mode):
                edits.written[path] = Content(LINK, 0, os.fsencode(os.readlink(file)))
            elif stat.S_ISDIR(status.st_mode):
                os.chmod(file, 0o700)
                if OPAQUE in os.listxattr(file) and os.getxattr(file, OPAQUE) == b"y":
                    edits.removed.add(path)
                edits.written[path] = Content(FOLDER)
                folders.append(f"{path}/")
            elif stat.S_ISREG(status.st_mode):
                os.chmod(file, status.st_mode | stat.S_IRUSR)
                data = Path(file).read_bytes()
                edits.written[path] = Content(mode_of(status.st_mode), status.st_mtime_ns, data)
            else:  # The mark of a deletion. A pipe or a socket is not kept either.
                edits.removed.add(path)
    return edits

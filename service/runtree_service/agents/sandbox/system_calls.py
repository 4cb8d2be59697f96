"""A seccomp filter, for the system calls that namespaces and limits leave open. Others pass."""

import errno
import os
import socket
import struct

# Each pair of numbers is for x86_64 and aarch64.
MACHINES = ("x86_64", "aarch64")
AUDIT_ARCH, SOCKET = (0xC000003E, 0xC00000B7), (41, 198)
REFUSED = {
    # They take memory that no process is charged for.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # They reach the server's keyring.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # It makes calls that no filter sees.
    "io_uring_setup": (425, 425),
}
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
NUMBER_AT, ARCH_AT, FIRST_ARGUMENT_AT = 0, 4, 16
X32 = 0x40000000  # The same calls have other numbers from here on.
ALLOW, REFUSE = (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def program() -> bytes:
    """Classic BPF. A jump says how many instructions to skip if its test holds, and if not."""
    if (name := os.uname().machine) not in MACHINES:
        raise OSError(f"the processor is {name}, and not {' or '.join(MACHINES)}")
    machine = MACHINES.index(name)
    steps = [(LOAD, 0, 0, ARCH_AT), (IF_EQUAL, 1, 0, AUDIT_ARCH[machine]), REFUSE]
    steps += [(LOAD, 0, 0, NUMBER_AT), (IF_AT_LEAST, 0, 1, X32), REFUSE]
    for numbers in REFUSED.values():
        steps += [(IF_EQUAL, 0, 1, numbers[machine]), REFUSE]
    # A virtual machine's sockets to its host belong to no network namespace.
    steps += [(IF_EQUAL, 0, 3, SOCKET[machine]), (LOAD, 0, 0, FIRST_ARGUMENT_AT)]
    steps += [(IF_EQUAL, 0, 1, socket.AF_VSOCK), REFUSE, ALLOW]
    return b"".join(struct.pack("HBBI", *step) for step in steps)

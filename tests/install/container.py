"""Runs a command where user namespaces are forbidden, as in a container. For x86-64.

python container.py landlock|nothing COMMAND ...
"""

import ctypes
import errno
import os
import struct
import sys

CLONE, UNSHARE, CLONE3, LANDLOCK, NEW_USER = 56, 272, 435, 444, 0x10000000
TAKE_DESCRIPTOR = 438
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2

available_feature, *command = sys.argv[1:]
denied_calls = {UNSHARE: errno.EPERM, CLONE3: errno.ENOSYS, TAKE_DESCRIPTOR: errno.EPERM}
if available_feature != "landlock":
    denied_calls[LANDLOCK] = errno.ENOSYS
instructions = [(LOAD, 0, 0, 0)]
for call, error in denied_calls.items():
    instructions += [(IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL | error)]
instructions += [(IF_EQUAL, 0, 3, CLONE), (LOAD, 0, 0, 16), (IF_ANY_BIT, 0, 1, NEW_USER)]
instructions += [(RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]

program = ctypes.create_string_buffer(
    b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
)
prctl = ctypes.CDLL(None).prctl
assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert (
    prctl(SECCOMP, FILTER, struct.pack("HP", len(instructions), ctypes.addressof(program)), 0, 0)
    == 0
)
os.execvp(command[0], command)

"""Builds a profile for the macOS sandbox, in which later lines take precedence."""

import json
from collections.abc import Iterable

# Allowing every sysctl would expose other processes' environments, which hold model keys.
_SYSCTL_PREFIXES = (
    "hw.", "machdep.cpu.", "sysctl.", "vm.", "net.routetable.", "kern.os", "kern.version",
    "kern.hostname", "kern.argmax", "kern.max", "kern.ngroups", "kern.usrstack", "kern.sysv.",
    "kern.boottime", "kern.secure_kernel", "kern.proc.pid.",
)  # fmt: skip
_OPERATIONS = {"read": "file-read*", "socket": "network-outbound"}
_NETWORK_SERVICES = (  # For DNS and certificates.
    "com.apple.dnssd.service",
    "com.apple.trustd.agent",
    "com.apple.SystemConfiguration.configd",
    "com.apple.SystemConfiguration.DNSConfiguration",
)


def _join_filters(filter_type: str, *values: str) -> str:
    return " ".join(f"({filter_type} {json.dumps(value, ensure_ascii=False)})" for value in values)


def build_profile(rules: Iterable[tuple[str, str]], network: bool) -> str:
    lines = [
        "(version 1) (deny default)",
        "(deny process-info*)",  # `default` does not cover it.
        "(allow signal process-info* (target same-sandbox))",
        "(allow process-fork process-exec file-read-metadata ipc-posix* pseudo-tty)",
        f"(allow sysctl-read {_join_filters('sysctl-name-prefix', *_SYSCTL_PREFIXES)})",
        '(allow file-read* (literal "/")) (allow file-read* file-write-data (subpath "/dev/fd"))',
        '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
        "(allow system-socket (socket-domain AF_UNIX))",
    ]
    if network:
        lines += [
            "(allow system-socket)",
            '(allow network* (remote ip) (local ip) (literal "/private/var/run/mDNSResponder"))',
            f"(allow mach-lookup {_join_filters('global-name', *_NETWORK_SERVICES)})",
        ]
    for access, path in rules:
        operations = _OPERATIONS.get(access, "file* network*")
        lines.append(f"(allow {operations} {_join_filters('subpath', path)})")
    return "\n".join(lines)

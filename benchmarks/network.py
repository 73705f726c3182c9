"""Two hosts on one machine: network namespaces with a delayed link between them, and no way out.

This needs Linux, root, and Debian's iproute2, vde-switch and vde-wirefilter. The delay is added in user space, which
works on kernels without netem, but takes CPU time and limits the bandwidth.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_PROGRAMS = ("ip", "vde_switch", "wirefilter")


@dataclass(frozen=True)
class Host:
    """Where a node's workers run. The default is this machine's loopback."""

    address: str = "127.0.0.1"
    interface: str = "lo" if sys.platform == "linux" else "lo0"
    namespace: str | None = None

    def enter(self) -> None:
        """Moves the calling process, which must have no other threads, to this host."""
        if self.namespace is not None:
            with Path("/run/netns", self.namespace).open() as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"Could not enter the network namespace {self.namespace}")


def require_namespaces() -> None:
    if sys.platform != "linux" or os.geteuid() != 0 or not all(map(shutil.which, _PROGRAMS)):
        raise SystemExit(
            "error: a delayed link needs Linux, root, and `apt-get install iproute2 vde-switch vde-wirefilter`. "
            "`--suites accuracy` runs without one."
        )


@contextlib.contextmanager
def linked_hosts(delay_ms: int) -> Iterator[tuple[Host, ...]]:
    """Two hosts whose packets take `delay_ms` in each direction. A third namespace holds the link."""
    wire = f"hogwild-{os.getpid()}-wire"
    hosts = tuple(Host(f"10.77.0.{node + 1}", "eth0", f"hogwild-{os.getpid()}-{node}") for node in range(2))
    with contextlib.ExitStack() as stack:
        switch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "switch")
        for namespace in (wire, *(host.namespace for host in hosts)):
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns delete {namespace}")
            _ip(f"-n {namespace} link set lo up")
        for node, host in enumerate(hosts):
            _ip(f"-n {wire} link add veth{node} type veth peer name {host.interface} netns {host.namespace}")
            _ip(f"-n {wire} tuntap add tap{node} mode tap")
            _ip(f"-n {wire} link add bridge{node} up type bridge")
            for port in (f"veth{node}", f"tap{node}"):
                _ip(f"-n {wire} link set {port} master bridge{node} up")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev {host.interface}")
            _ip(f"-n {host.namespace} link set {host.interface} up")
        stack.enter_context(_running(wire, "vde_switch", "--hub", "--tap", "tap0", "--sock", str(switch)))
        _wait_until_up(wire, "bridge0", "tap0")
        stack.enter_context(_running(wire, "wirefilter", "-v", f"{switch}:tap://tap1", "-d", str(delay_ms)))
        _wait_until_up(wire, "bridge1", "tap1")
        yield hosts


def _ip(arguments: str) -> str:
    return subprocess.run(["ip", *arguments.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def _running(namespace: str, *command: str) -> Iterator[None]:
    # Both programs end when their input does.
    arguments = ["ip", "netns", "exec", namespace, *command]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def _wait_until_up(namespace: str, *devices: str) -> None:
    deadline = time.monotonic() + 10
    while not all("state UP" in _ip(f"-n {namespace} link show {device}") for device in devices):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{' and '.join(devices)} did not come up in the network namespace {namespace}.")
        time.sleep(0.05)

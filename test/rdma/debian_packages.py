"""The programs and the kernel of the virtual machine: Debian's packages, unpacked into a cache and not installed."""

import os
import re
import subprocess
import tempfile
import zlib
from pathlib import Path

from support.stages import missing

PACKAGES = [
    "qemu-system-x86",
    "qemu-system-data",
    "seabios",
    "busybox-static",
    "libibverbs1",
    "libibverbs-dev",
    "ibverbs-providers",
    "iproute2",
]


def _run(*command, folder=None):
    try:
        return subprocess.run(
            command, cwd=folder, env={**os.environ, "LC_ALL": "C"}, check=True, capture_output=True, text=True
        ).stdout
    except FileNotFoundError:
        return missing(f"the virtual machine is made of Debian's packages, and there is no {command[0]}")
    except subprocess.CalledProcessError as error:
        return missing(f"`{' '.join(command[:2])}` failed (has `apt-get update` run?): {error.stderr.strip()}")


def unpacked_root():
    """A folder with the packages, and with whatever they need that this host lacks."""
    plan = _run("apt-get", "install", "--simulate", "--reinstall", "--no-install-recommends", *PACKAGES)
    kernel = re.findall(r"Depends: (linux-image-\S+)", _run("apt-cache", "depends", "linux-image-amd64"))[:1]
    if not kernel:
        missing("apt knows no kernel for amd64")
    names = sorted({*kernel, *PACKAGES, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE)})
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-tests"
    root = cache / f"rdma-vm-{zlib.crc32(' '.join(names).encode()):08x}"
    if not root.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _run("apt-get", "download", *names, folder=scratch)
            for package in Path(scratch).glob("*.deb"):
                _run("dpkg-deb", "--extract", package.name, "root", folder=scratch)
            (Path(scratch) / "root").rename(root)
    return root

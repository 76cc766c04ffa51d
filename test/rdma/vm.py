"""A virtual machine with a soft-RoCE device and no network, which runs this host's Python on this checkout."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from rdma.debian_packages import unpacked_root
from support.stages import missing

DEVICE = "rxe0"
CHECKOUT = Path(__file__).resolve().parents[2]
LIBRARIES = "usr/lib/x86_64-linux-gnu"
# In the order in which they load.
MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
    *("crc32_generic", "udp_tunnel", "ip6_udp_tunnel", "ib_core", "ib_uverbs", "rdma_rxe", "dummy"),
]

INIT = """#!/tools/busybox sh
/tools/busybox --install -s /tools
export PATH=/tools
trap 'poweroff -f' EXIT
set -e
mkdir -p /proc /sys /dev /tmp /etc/libibverbs.d
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done
tag=0
for folder in {shares}; do
    mkdir -p "$folder"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 "share$tag" "$folder"
    tag=$((tag + 1))
done
ln -s usr/lib usr/lib64 /
export LD_LIBRARY_PATH={library_path}
ip link set lo up
ip address add 192.0.2.1/24 dev dummy0
ip link set dummy0 up
{root}/usr/bin/rdma link add {device} type rxe netdev dummy0
echo driver {root}/{libraries}/libibverbs/librxe > /etc/libibverbs.d/rxe.driver
ulimit -l unlimited
cd {checkout}
LD_PRELOAD=/finite_retries.so {command}
echo {success}
"""
SUCCESS = "the command succeeded"


def run(command, scratch, timeout_s):
    """Whether the command succeeded in the guest, and all that the guest printed."""
    root = unpacked_root()
    library_path = f"{root / LIBRARIES}:{root / LIBRARIES.removeprefix('usr/')}"
    wanted = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), CHECKOUT, root}
    shares = sorted(str(folder) for folder in wanted if wanted.isdisjoint(folder.parents))
    init = INIT.format(
        shares=shlex.join(shares),
        library_path=shlex.quote(library_path),
        root=shlex.quote(str(root)),
        libraries=LIBRARIES,
        device=DEVICE,
        checkout=shlex.quote(str(CHECKOUT)),
        command=shlex.join(command),
        success=SUCCESS,
    )
    # Emulation needs no /dev/kvm, which CI machines seldom have.
    qemu = shlex.split(
        "-accel tcg -cpu max -smp 2 -m 2048 -nodefaults -nic none -display none -serial stdio -no-reboot"
    )
    qemu += ["-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios"]
    qemu += ["-kernel", next(root.glob("boot/vmlinuz-*")), "-initrd", _initramfs(root, init, scratch)]
    qemu += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
    for tag, folder in enumerate(shares):
        qemu += ["-virtfs", f"local,path={folder},mount_tag=share{tag},security_model=none,readonly=on,multidevs=remap"]
    console = scratch / "console.log"
    with console.open("wb") as output, contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [root / "usr/bin/qemu-system-x86_64", *qemu],
            env={**os.environ, "LD_LIBRARY_PATH": library_path, "QEMU_MODULE_DIR": str(root / LIBRARIES / "qemu")},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=timeout_s,
        )
    printed = console.read_text(errors="replace")
    return SUCCESS in printed.splitlines(), printed


def _initramfs(root, init, scratch):
    tree = scratch / "initramfs"
    for folder in ("tools", "modules"):
        (tree / folder).mkdir(parents=True)
    busybox = shutil.copy(next(root.glob("**/bin/busybox")), tree / "tools")
    modules = {path.stem: path for path in root.rglob("*.ko")}
    if absent := [name for name in MODULES if name not in modules]:
        missing(f"the virtual machine is made for Debian 12, and this kernel has no module {absent[0]}.ko")
    for order, name in enumerate(MODULES):
        shutil.copy(modules[name], tree / "modules" / f"{order:02}-{name}.ko")
    compiler = shutil.which("cc") or missing("there is no C compiler")
    source = Path(__file__).with_name("finite_retries.c")
    flags = ["-shared", "-fPIC", "-I", root / "usr/include", "-o", tree / "finite_retries.so"]
    subprocess.run([compiler, *flags, source], check=True)
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = scratch / "initramfs.cpio"
    with archive.open("wb") as output:
        subprocess.run([busybox, "cpio", "-o", "-H", "newc"], input=names.encode(), cwd=tree, stdout=output, check=True)
    return archive

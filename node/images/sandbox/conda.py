"""Pins and installs conda-forge's packages.

conda.py pin SPEC...       prints a line of a lock for each package that the specs need
conda.py install PREFIX    installs the packages in the lines of a lock on standard input
"""

import asyncio
import os
import sys

import rattler

MIRROR = os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/")
CHANNEL = rattler.Channel(f"{MIRROR}/conda-forge" if MIRROR else "conda-forge")
# The C library of Debian 13, which is not the one of every machine that renews the lock.
GLIBC = rattler.GenericVirtualPackage(
    rattler.PackageName("__glibc"), rattler.Version("2.41"), rattler.BuildString("0")
)


async def pin(specs: list[str]) -> None:
    for record in await rattler.solve([CHANNEL], specs, virtual_packages=[GLIBC]):
        digest = (record.sha256 or b"").hex()
        path = f"/{record.subdir}/{record.file_name}"
        print(f"conda {record.name.normalized} {record.version} sha256:{digest} {path}")


def read_pin(line: str) -> rattler.RepoDataRecord:
    _, name, version, digest, path, *_ = line.split()
    _, subdir, file_name = path.split("/")
    build = rattler.BuildString(file_name.rsplit("-", 1)[1].split(".")[0])
    sha256 = bytes.fromhex(digest.removeprefix("sha256:"))
    package = rattler.PackageRecord(name, version, build, 0, subdir, sha256=sha256)
    url = CHANNEL.base_url.rstrip("/") + path
    return rattler.RepoDataRecord(package, file_name, url, CHANNEL.base_url)


async def install(prefix: str) -> None:
    records = [read_pin(line) for line in sys.stdin]
    await rattler.install(records, prefix, execute_link_scripts=False, show_progress=False)


asyncio.run(pin(sys.argv[2:]) if sys.argv[1] == "pin" else install(sys.argv[2]))
# The library's threads can crash while Python shuts down in the usual way.
sys.stdout.flush()
os._exit(0)

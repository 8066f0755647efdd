"""Installs packages of conda-forge into a folder.

Usage: conda.py PREFIX CACHE [--no-deps] SPEC...
"""

import argparse
import asyncio
import os
from pathlib import Path

import rattler

CHANNELS = ["conda-forge"]


async def install(prefix: Path, cache: Path, specs: list[str], no_deps: bool) -> None:
    gateway = rattler.Gateway(cache_dir=cache / "index")
    if no_deps:
        records = []
        for spec in specs:
            found = await gateway.query(CHANNELS, ["linux-64", "noarch"], [spec], recursive=False)
            candidates = [record for source in found for record in source]
            if not candidates:
                raise SystemExit(f"conda-forge has no package that matches {spec}")
            records.append(max(candidates, key=lambda it: (it.version, it.build_number)))
    else:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(CHANNELS, specs, gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache / "packages", show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--no-deps", action="store_true")
    asyncio.run(install(**vars(parser.parse_intermixed_args())))
    # rattler's threads may still be calling Python, which can crash an orderly shutdown.
    os._exit(0)

"""Builds the simulator for this interpreter's torch, unless that is done, and prints the library's folder."""

import fcntl
import hashlib
import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "src"
TESTED_TORCH = "2.14"
CUDA_MAJOR = "13"
COMPILER = os.environ.get("CXX", "g++")
COMPILE = ["-std=c++20", "-O2", "-g1", "-fPIC", "-Wall", "-Wno-deprecated-declarations"]
# Its own C++ library, since it is loaded ahead of everything into every child process.
LINK = [
    "-shared",
    "-static-libstdc++",
    "-static-libgcc",
    "-pthread",
    "-ldl",
    "-Wl,-z,defs,-soname,libcuda.so.1",
]
LIBRARY = "libcuda.so.1"
ALIASES = ["libcuda.so", "libnvidia-ml.so.1"]


def fail(message):
    sys.exit(f"gpusim: {message}")


def installed_torch():
    """Its version and the folders with its CUDA headers. Importing torch would take seconds."""
    advice = f"Make an environment with {SOURCES.parent / 'setup'}"
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        fail(f"{sys.executable} has no torch. {advice}")
    package = Path(spec.origin).parent
    facts = runpy.run_path(str(package / "version.py"))
    version, cuda = facts["__version__"], facts["cuda"]
    if cuda is None:
        fail(f"torch {version} of {sys.executable} is not a CUDA build. {advice}")
    if cuda.split(".")[0] != CUDA_MAJOR:
        fail(f"torch {version} is built for CUDA {cuda}, and the simulator for CUDA {CUDA_MAJOR}. {advice}")
    site = package.parent
    # Triton supplies crt/, which the runtime's headers include and its wheel leaves out.
    headers = [
        site / f"nvidia/cu{CUDA_MAJOR}/include",
        site / "nvidia/cudnn/include",
        site / "nvidia/nccl/include",
    ]
    headers.append(site / "triton/backends/nvidia/include")
    for folder in headers:
        if not folder.is_dir():
            fail(f"the headers in {folder} are missing. {advice}")
    return version, headers


def cache_folder():
    if chosen := os.environ.get("GPUSIM_CACHE"):
        candidates = [Path(chosen)]
    else:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        candidates = [home / "gpusim", Path(tempfile.gettempdir()) / f"gpusim-cache-{os.getuid()}"]
    for folder in candidates:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # LD_PRELOAD cannot hold a path with a space or a colon.
        if folder.stat().st_uid == os.getuid() and not set(" :") & set(str(folder.resolve())):
            return folder.resolve()
    return fail("set GPUSIM_CACHE to a folder of yours, with no space or colon in its path")


def fingerprint(version):
    digest = hashlib.sha256(repr([version, COMPILER, COMPILE, LINK]).encode())
    for path in sorted(SOURCES.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def compiler(*arguments):
    try:
        subprocess.run([COMPILER, *map(str, arguments)], check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError):
        fail(f"the build failed. It needs g++ 11 or later, and used {COMPILER}")


def build(target, headers):
    includes = [f"-I{SOURCES}", *(f"-isystem{folder}" for folder in headers)]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in SOURCES.rglob("*.cpp")}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(
                pool.map(
                    lambda source: compiler(*COMPILE, *includes, "-c", source, "-o", objects[source]), objects
                )
            )
        result = Path(scratch, "result")
        result.mkdir()
        compiler(
            *objects.values(),
            *LINK,
            f"-Wl,--version-script={SOURCES / 'exports.map'}",
            "-o",
            result / LIBRARY,
        )
        for alias in ALIASES:
            (result / alias).symlink_to(LIBRARY)
        result.rename(target)


def main():
    version, headers = installed_torch()
    target = cache_folder() / fingerprint(version)
    with open(target.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            if not version.startswith(f"{TESTED_TORCH}."):
                print(
                    f"gpusim: written for torch {TESTED_TORCH}, not {version}: run selftest.py",
                    file=sys.stderr,
                )
            print(f"gpusim: building into {target}", file=sys.stderr)
            build(target, headers)
    (target.parent / "jiterator").mkdir(exist_ok=True)
    print(target)


if __name__ == "__main__":
    main()

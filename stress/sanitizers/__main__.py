"""Run the C data structures under ThreadSanitizer, then the extension under ASan and UBSan.

Needs gcc with its sanitizer runtimes, and pytest with pytest-timeout and pytest-xdist.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "src" / "shardpool"
NATIVE = Path("_engine", "native")
TESTS = ["tests/engine", "tests/core/contract"]

GCC = ["gcc", "-std=c11", "-O1", "-g", "-fno-omit-frame-pointer", "-Wall", "-Wextra"]
PARTS = ["ring", "cache", "wait_queue"]  # those that are free of Python
HARNESS_TIMEOUT = 60  # a ring that has lost its slots spins for ever

# ASan sees only what comes from malloc. A free-threaded build must take its objects from mimalloc,
# so there the best to be had is Python's own guard bytes, and its overwriting of freed objects.
ALLOCATOR = "debug" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc"


def run(what, command, *, timeout=None, **environment):
    print(f"== {what}", flush=True)
    try:
        done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"FAILED: {what}: {error}")
    if done.returncode:
        sys.exit(f"FAILED: {what}: exit status {done.returncode}")


def check_alone(scratch, part):
    source, program = Path(__file__).with_name(f"{part}_harness.c"), scratch / part
    flags = ["-fsanitize=thread", "-pthread", f"-I{PACKAGE / NATIVE}"]
    run(f"build the {part} with ThreadSanitizer", [*GCC, *flags, source, "-o", program])
    run(f"hammer the {part}", [program], timeout=HARNESS_TIMEOUT, TSAN_OPTIONS="halt_on_error=1")


def build_extension(scratch):
    """Copy the package into `scratch`, and give the path of the extension built there."""
    copy = scratch / PACKAGE.name
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    extension = copy / "_engine" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    flags = [
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
        "-fPIC",
        "-shared",
        f"-I{sysconfig.get_path('include')}",
    ]
    command = [*GCC, *flags, *copy.rglob("*.c"), "-o", extension]
    run("build the extension with AddressSanitizer and UBSan", command)
    return extension


def check_extension(scratch, tests):
    extension = build_extension(scratch)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Capturing by descriptor would swallow the report of a process that a sanitizer ends.
    options = ["-q", "-n2", "--brief", "--max-worker-restart=0", "--capture=sys"]
    try:
        run(
            "test the sanitized extension",
            [sys.executable, "-m", "pytest", "-p", f"{__package__}.plugin", *options, *tests],
            LD_PRELOAD=runtime,  # it must come first, and Python was not linked with it
            # CPython does not free everything at exit.
            ASAN_OPTIONS=f"detect_leaks=0:log_path={scratch / 'report'}",
            UBSAN_OPTIONS="print_stacktrace=1",
            PYTHONMALLOC=ALLOCATOR,
            PYTHONPATH=str(scratch),
            SHARDPOOL_ENGINE="native",
            SANITIZED_EXTENSION=str(extension),
        )
    finally:
        reports = [path.read_text() for path in scratch.glob("report.*")]
        print(*reports, sep="\n", end="", file=sys.stderr)
    if reports:
        sys.exit("FAILED: the tests passed, but AddressSanitizer reported on a child process")


def main():
    parser = argparse.ArgumentParser(prog="python -m stress.sanitizers", description=__doc__)
    parser.add_argument("tests", nargs="*", default=TESTS, help=f"default: {' '.join(TESTS)}")
    tests = parser.parse_args().tests
    with tempfile.TemporaryDirectory(prefix="shardpool-sanitizers-") as scratch:
        for part in PARTS:
            check_alone(Path(scratch), part)
        check_extension(Path(scratch), tests)
    print("== the sanitizers found nothing")


if __name__ == "__main__":
    main()

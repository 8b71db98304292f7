"""Runs each `bench_<name>.py` here, or those named, and prints a Markdown table.

A benchmark module has `rows()`, which yields `timing.Row`s. JAX picks the device.
"""

import importlib
import os
import platform
import sys
from pathlib import Path

# Before NumPy loads: peers run their own threads, and should get the best kernels for this CPU.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
# Some jobs run in processes of their own, which must find room on a GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def main() -> None:
    import jax

    from jaxoff.runtime import num_cores

    known = sorted(path.stem[6:] for path in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark named {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {num_cores()} CPU cores "
        f"({platform.machine()}), Python {platform.python_version()}\n"
    )
    print(
        "| Job | First call | jaxoff | Peer | Peer's time | Peer / jaxoff |\n" + "| --- " * 6 + "|"
    )
    for name in sys.argv[1:] or known:
        try:
            _print_rows(name)
        except ModuleNotFoundError as error:
            print(f"| {name}: not run, for want of {error.name} |", flush=True)


def _print_rows(name: str) -> None:
    for row in importlib.import_module(f"experiments.benchmarks.bench_{name}").rows():
        peer = ["", ""] if row.peer is None else [_time(row.peer), f"{row.peer / row.ours:.3g}"]
        cells = [row.job, _time(row.first), _time(row.ours), row.peer_name, *peer]
        print("| " + " | ".join(cells) + " |", flush=True)


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


if __name__ == "__main__":
    main()

"""The constants by which samplers and solvers are chosen and shaped, for each kind of device."""

from typing import NamedTuple

from jaxoff.runtime.kernels import on_cpu


class Tuning(NamedTuple):
    """Costs and sizes. They affect speed and which sample a key gives, but no distribution.

    Attributes:
        steps_per_split: How many simulated steps cost as much as one binomial draw.
        entries_per_lane: How many draws each parallel lane of a rejection sampler makes in
            sequence.
        block_widths: The smallest and the largest number of binomial draws that run together.
        lanes: The fewest parallel lanes that count one dataset's steps, and the most that record
            its episodes.
        unroll: How many iterations of the step-by-step sampler are unrolled into one.
        flops_per_cell: LU is chosen while S**3 is below this many times the number of cells.
        small_system: The most states whose systems are solved by plain elimination.
        blocked_system: The most states whose batched systems are solved by block elimination.
        sparse_patience: How many sparse products a large chain is given before SciPy takes over.
    """

    steps_per_split: int
    entries_per_lane: int
    block_widths: tuple[int, int]
    lanes: tuple[int, int]
    unroll: int
    flops_per_cell: int
    small_system: int
    blocked_system: int
    sparse_patience: int


_CPU = Tuning(20, 32, (16, 1024), (1, 512), 1, 3000, 40, 384, 32)
# On an accelerator, each operation in a sequence has a cost and its width has little, so these make
# loops short and wide. `lanes` and `small_system` were measured on an H100; the rest are estimates.
_ACCELERATOR = Tuning(100, 1, (128, 65_536), (16, 65_536), 32, 3000, 0, 0, 512)


def tuning() -> Tuning:
    """Return the constants for JAX's default device."""
    return _CPU if on_cpu() else _ACCELERATOR


def rounded_up(size: int) -> int:
    """Round up by less than an eighth, so that similar sizes share their compiled code."""
    grain = 2 ** max(size.bit_length() - 4, 0)
    return -(-size // grain) * grain


def bucket(size: int, least: int, small: int = 256) -> int:
    """Round max(size, least) up to a power of two, or if it exceeds `small`, by `rounded_up`."""
    size = max(size, least)
    return 1 << (size - 1).bit_length() if size <= small else rounded_up(size)

"""Threads, scratch memory and the instruction set."""

from ._builtin import builtin


@builtin
def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use, the caller's included.

    A call on torch tensors runs on torch's threads, and uses all `torch.get_num_threads()` of them
    until this or HALFTILE_NUM_THREADS sets a lower count. Results never depend on the count.

    >>> ht.set_num_threads(1)
    >>> ht.get_num_threads()
    1
    """


@builtin
def get_num_threads() -> int:
    """The most threads that a call on NumPy arrays may use.

    It starts as HALFTILE_NUM_THREADS, else the physical cores in the affinity mask, or the CPU
    quota if that is smaller. Where OpenMP has pinned the caller, its places stand for the mask.

    >>> ht.get_num_threads() >= 1
    True
    """


@builtin
def release_scratch() -> None:
    """Frees the scratch memory that is kept between calls: as much as the largest one needed.

    Calls that are running in other threads keep theirs, and later ones allocate anew.

    >>> ht.release_scratch()
    """


@builtin
def isa() -> str:
    """The instruction set in use: HALFTILE_ISA, else the best that the CPU runs.

    >>> ht.isa() in ht.available_isas()
    True
    """


@builtin
def available_isas() -> tuple[str, ...]:
    """The values that HALFTILE_ISA may take on this CPU, with the best last.

    >>> "quantum" in ht.available_isas()
    False
    """

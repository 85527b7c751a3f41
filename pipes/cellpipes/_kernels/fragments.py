"""Find the regions that fragments add to. The regions are sorted by start, and may overlap."""

from cellpipes._kernels.jit import loop
from cellpipes._types import Array, Rows


@loop
def link_regions(rights: Rows, further: Rows) -> None:
    """Give each region the nearest one before it that ends later, or -1."""
    for i in range(len(rights)):
        j = i - 1
        while j >= 0 and rights[j] <= rights[i]:
            j = further[j]
        further[i] = j


@loop
def find_hits(
    rows: Rows, firsts: Rows, lasts: Rows, tops: Rows, regions: Rows, bounds: Rows, hits: Rows, adds: Array
) -> int:
    """Write as many hits as fit, and return how many there are. `adds` marks the fragments that have one.

    A fragment has the ends `firsts` and `lasts`, and `tops` regions start no later than that. To a region
    that it overlaps, it adds the number of its ends there, kept within `bounds`. `regions` has a row for
    each: its start, end, link and column. A hit is twice the place in the flattened matrix, plus 1 for a 2.
    """
    count = 0
    for i in range(len(rows)):
        before, j = count, tops[i] - 1
        while j >= 0:
            if regions[j, 1] <= firsts[i]:
                j = regions[j, 2]  # All those between end no later.
                continue
            inside = int(regions[j, 0] <= firsts[i]) + int(lasts[i] < regions[j, 1])
            added = min(max(inside, bounds[0]), bounds[1])
            if added:
                if count < len(hits):
                    hits[count] = 2 * (rows[i] * len(regions) + regions[j, 3]) + added - 1
                count += 1
            j -= 1
        adds[i] = count > before
    return count

"""Finding a sheet's header under its titles, and the rows that hold anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flexlogit.tables.table import Wanted, folded

SEARCHED_ROWS = 100


def find_header(rows: Sequence[Sequence[Any]], wanted: Wanted) -> tuple[tuple[int, int], int]:
    """How good the best header is, and its position.

    The best one has the most of the wanted names and then, to be useful in a message about a
    misspelt name, the most cells.
    """
    keys = {folded(name) for name in wanted.names}
    best, position = (0, 0), 0
    for place, row in enumerate(rows[:SEARCHED_ROWS]):
        cells = [cell for cell in map(folded, row) if cell]
        quality = len(keys.intersection(cells)), len(cells)
        if quality > best:
            best, position = quality, place
    return best, position


def without_blank_rows(frame: pd.DataFrame, first_row: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows that hold anything, and their numbers in the file."""
    blank = np.arange(len(frame))
    for position in range(frame.shape[1]):
        cells = frame.iloc[:, position]
        cells = cells if len(blank) == len(frame) else cells.iloc[blank]
        empty = cells.isna().to_numpy()
        if cells.dtype.kind == "O":
            empty = empty | (cells.astype(str).str.strip() == "").to_numpy(bool, na_value=True)
        blank = blank[empty]
    kept = np.delete(np.arange(len(frame)), blank)
    if blank.size:
        frame = frame.iloc[kept].reset_index(drop=True)
    return frame, kept + first_row

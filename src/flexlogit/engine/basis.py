"""The change from a model matrix's coefficients to the parameters that are fitted."""

from collections.abc import Sequence

import numpy as np


class Basis:
    """A block-diagonal map from parameters to coefficients, whose first block is an identity."""

    def __init__(self, unchanged: int, blocks: Sequence[np.ndarray]) -> None:
        self.shape = tuple(unchanged + sum(each.shape[axis] for each in blocks) for axis in (0, 1))
        self.matrix = np.zeros(self.shape)
        self.matrix[:unchanged, :unchanged] = np.eye(unchanged)
        self._unchanged, self._blocks = unchanged, []
        rows = columns = slice(unchanged)
        for block in blocks:
            rows = slice(rows.stop, rows.stop + block.shape[0])
            columns = slice(columns.stop, columns.stop + block.shape[1])
            self.matrix[rows, columns] = block
            self._blocks.append((block, rows, columns))

    def congruent(self, square: np.ndarray, transposed: bool = False) -> np.ndarray:
        """basis' @ square @ basis for a symmetric matrix, or the same with the transpose."""
        for _ in range(2):
            half = np.empty((self.shape[not transposed], square.shape[1]))
            half[: self._unchanged] = square[: self._unchanged]
            for block, rows, columns in self._blocks:
                if transposed:
                    np.matmul(block, square[columns], out=half[rows])
                else:
                    np.matmul(block.T, square[rows], out=half[columns])
            square = half.T
        return half

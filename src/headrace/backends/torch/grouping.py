"""Rows that each use one of several matrices, as experts' and adapters' do. Nothing here waits for the device."""

from dataclasses import dataclass

import torch

from headrace.backends.torch.matrices import Matrix, QuantizedMatrix

_DECODED_VALUES = 1 << 25  # of the weights that are gathered or decoded at once


@dataclass(frozen=True)
class Grouping:
    groups: torch.Tensor  # of each row; the count of groups stands for none
    tile_rows: torch.Tensor  # [tile, row], all of one group; the count of rows stands for none
    tile_groups: torch.Tensor

    @classmethod
    def of(cls, groups: torch.Tensor, num_groups: int) -> "Grouping":
        """Rows outside [0, num_groups) are in no tile. There are as many tiles as any grouping could need."""
        count, device = len(groups), groups.device
        size = 64 if count >= 64 * num_groups else 16
        num_tiles = min(count, count // size + num_groups)
        groups = torch.where((groups >= 0) & (groups < num_groups), groups, num_groups)
        counts = groups.new_zeros(num_groups + 1).scatter_add(0, groups, torch.ones_like(groups))
        tiles = (counts + size - 1) // size
        ordered, order = groups.sort(stable=True)
        shifts = (tiles.cumsum(0) - tiles) * size - (counts.cumsum(0) - counts)
        places = torch.where(
            ordered < num_groups, torch.arange(count, device=device) + shifts[ordered], num_tiles * size
        )
        rows = groups.new_full((num_tiles * size + 1,), count).scatter(0, places, order)[:-1].view(num_tiles, size)
        return cls(groups, rows, torch.cat([groups, groups.new_zeros(1)])[rows[:, 0]])


def multiply(x: torch.Tensor, matrix: QuantizedMatrix) -> torch.Tensor:
    x, count = matrix.inputs(x), max(1, _DECODED_VALUES // matrix.num_columns)
    pieces = (slice(first, first + count) for first in range(0, len(matrix.levels), count))
    return torch.cat([x @ matrix.decoded(piece, x.dtype).T for piece in pieces], 1)


def multiply_groups(x: torch.Tensor, matrices: Matrix, grouping: Grouping) -> torch.Tensor:
    """A row that is in no group gives zeros."""
    x = matrices.inputs(x, grouping.groups) if isinstance(matrices, QuantizedMatrix) else x
    num_outputs = (matrices.levels if isinstance(matrices, QuantizedMatrix) else matrices).shape[1]
    x, out = torch.nn.functional.pad(x, (0, 0, 0, 1)), x.new_zeros(len(x) + 1, num_outputs)
    count = max(1, _DECODED_VALUES // num_outputs // x.shape[1])
    for rows, groups in zip(grouping.tile_rows.split(count), grouping.tile_groups.split(count), strict=True):
        weights = matrices.decoded(groups, x.dtype) if isinstance(matrices, QuantizedMatrix) else matrices[groups]
        out[rows.flatten()] = torch.bmm(x[rows], weights.to(x.dtype).mT).flatten(0, 1)
    return out[:-1]

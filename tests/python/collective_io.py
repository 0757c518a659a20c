"""Writes an HDF5 dataset collectively by columns, and reads it back by rows."""

import sys

import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
side = 256 * world.size
whole = np.arange(side * side, dtype="f8").reshape(side, side)
mine = slice(256 * world.rank, 256 * (world.rank + 1))

with h5py.File(sys.argv[1], "w", driver="mpio", comm=world) as file:
    dataset = file.create_dataset("grid", whole.shape, dtype="f8")
    with dataset.collective:
        dataset[:, mine] = whole[:, mine]

with h5py.File(sys.argv[1], "r", driver="mpio", comm=world) as file:
    dataset = file["grid"]
    with dataset.collective:
        assert (dataset[mine, :] == whole[mine, :]).all()

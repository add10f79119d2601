"""Real files as input: a mapped table that fits in memory, and a stream that comes from disk."""

import mmap
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lab.jobs.harness import DATA, RANK, orders

_ROW, _RECORD = 4096, 16384


class Files:
    def __init__(self):
        with (DATA / f"table{RANK}").open("rb") as file:
            table = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        table.madvise(mmap.MADV_RANDOM)
        self._table = np.frombuffer(table, np.uint8).reshape(-1, _ROW)
        self._stream = os.open(os.environ["LAB_VOLUME"], os.O_RDONLY | os.O_DIRECT)
        self._records = os.lseek(self._stream, 0, os.SEEK_END) // _RECORD
        self._buffer = mmap.mmap(-1, _RECORD)

    def fetch(self, rows, records, shape):
        """Bytes of that shape, mixed from random rows of the table and records of the stream."""
        parts = [self._table[np.random.randint(len(self._table), size=rows), :256].ravel()]
        for _ in range(records):
            os.preadv(self._stream, [self._buffer], random.randrange(self._records) * _RECORD)
            parts.append(np.frombuffer(self._buffer, np.uint8).copy())
        return torch.from_numpy(np.resize(np.concatenate(parts), shape))


class _Batches(IterableDataset):
    def __init__(self, shapes, rows, records):
        self._shapes, self._rows, self._records = shapes, rows, records

    def __iter__(self):
        files = Files()
        for shape in self._shapes:
            if orders["fetch"]:  # A slow remote store.
                time.sleep(orders["fetch"])
            until = time.thread_time() + orders["decode"]  # Costly preprocessing.
            while time.thread_time() < until:
                sum(range(500))
            yield files.fetch(self._rows, self._records, shape), torch.randint(10, shape[:1])


def loader(shapes, rows, records=0, workers=0):
    batches = _Batches(shapes, rows, records)
    return iter(DataLoader(batches, batch_size=None, num_workers=workers))

"""What the jobs share: a log of their own steps, an end, and a small language model."""

import os
import time
from pathlib import Path

from lab.orders import Orders

RANK, RUN = int(os.environ.get("RANK", 0)), Path(os.environ["LAB_RUN"])
orders = Orders(RUN / "orders")
_log = (RUN / f"steps{RANK}").open("a", buffering=1)
_TOKENS = 48

os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[RANK]})


def note_step():
    _log.write(f"{time.time():.4f}\n")


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 1024}
    return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


def texts():
    import torch

    class Texts(torch.utils.data.IterableDataset):
        """Whole batches. On orders they come slowly, or the last rank's are longer."""

        def __iter__(self):
            while True:
                time.sleep(orders["fetch"])
                extra = orders["extra"] * (int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK)
                tokens = torch.randint(1024, (8, round(_TOKENS * (1 + extra))))
                yield {"input_ids": tokens, "labels": tokens}

    return torch.utils.data.DataLoader(Texts(), batch_size=None)

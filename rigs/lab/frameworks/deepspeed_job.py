"""DeepSpeed's ZeRO stage 2."""

import deepspeed
import torch

from lab.frameworks import common

deepspeed.init_distributed("gloo")
model = common.language_model()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
    "steps_per_print": 10**6,
}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for batch in common.texts():
    engine.backward(engine(**batch).loss)
    engine.step()
    common.note_step()

"""A server's `generate`, with a pause between requests. A step is one token."""

import time

import torch

from lab.frameworks import common

model = common.language_model().eval()
model.register_forward_hook(lambda *_: common.note_step())
while True:
    prompts = torch.randint(1, 1024, (64, 2))
    model.generate(prompts, min_new_tokens=24, max_new_tokens=24, pad_token_id=0)
    time.sleep(0.02)

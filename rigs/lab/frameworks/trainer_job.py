"""Hugging Face's Trainer, which runs on Accelerate."""

from transformers import Trainer, TrainerCallback, TrainingArguments

from lab.frameworks import common


class Log(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        common.note_step()


class BatchedTrainer(Trainer):
    def get_train_dataloader(self):
        return common.texts()


quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
arguments = TrainingArguments(
    common.RUN, max_steps=10**6, use_cpu=True, ddp_backend="gloo", **quiet
)
BatchedTrainer(common.language_model(), arguments, callbacks=[Log()]).train()

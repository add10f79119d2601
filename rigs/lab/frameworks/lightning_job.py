import lightning
import torch

from lab.frameworks import common


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.language_model()

    def training_step(self, batch):
        common.note_step()
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=10**6, **quiet)
trainer.fit(Module(), common.texts())

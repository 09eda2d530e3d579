"""Trains a small transformer with Lightning. Start it again, on any device count, to resume."""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from language_model import ByteTransformer, compute_summed_loss
from lightning.pytorch.callbacks import ModelCheckpoint
from text_data import read_text
from torch.utils.data import DataLoader, TensorDataset

import libckpt.lightning


class LanguageModel(pl.LightningModule):
    def __init__(self, length: int = 64, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = ByteTransformer(length)

    def train_dataloader(self) -> DataLoader[tuple[torch.Tensor, ...]]:
        length = self.hparams["length"]
        sequences = torch.tensor(list(read_text(None).encode())).unfold(0, length + 1, length)
        return DataLoader(TensorDataset(sequences[:, :-1], sequences[:, 1:]), 8, shuffle=True)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        loss = compute_summed_loss(self.model, inputs, targets) / targets.numel()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.6f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--checkpoints", type=Path, default="runs/lightning", help="where to save and resume")
    add("--epochs", type=int, default=3, help="the number of epochs to train up to")
    add("--batches", type=int, default=20, help="batches per epoch and device")
    add("--accelerator", default="auto")
    add("--devices", default="auto", help="devices per node")
    add("--nodes", type=int, default=1)
    args = parser.parse_args()

    pl.seed_everything(0)
    trainer = pl.Trainer(
        strategy=libckpt.lightning.DDPStrategy(background=True),  # In place of "ddp".
        callbacks=[
            ModelCheckpoint(args.checkpoints, filename="last", enable_version_counter=False)
        ],
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=args.epochs,
        limit_train_batches=args.batches,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(), ckpt_path="last")


if __name__ == "__main__":
    main()

"""Trains a small GPT-2 with transformers. Start it again, on any rank count, to resume."""

import argparse
from pathlib import Path

import torch
import transformers
from text_data import read_text

import libckpt.transformers

SEQUENCE_LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--checkpoints", type=Path, default="runs/transformers", help="where to save and resume")
    add("--steps", type=int, default=100, help="the number of steps to train up to")
    add("--save-every", type=int, default=20, help="steps between checkpoints")
    args = parser.parse_args()

    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=SEQUENCE_LENGTH, n_embd=64, n_layer=2, n_head=4
    )
    config.bos_token_id = config.eos_token_id = 0
    tokens = torch.tensor(list(read_text(None).encode()))
    sequences = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    trainer = libckpt.transformers.Trainer(  # In place of transformers.Trainer.
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(
            output_dir=str(args.checkpoints),
            max_steps=args.steps,
            learning_rate=3e-3,
            lr_scheduler_type="constant",
            logging_steps=args.save_every,
            save_steps=args.save_every,
            save_total_limit=2,
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
        ),
        train_dataset=[{"input_ids": sequence, "labels": sequence} for sequence in sequences],
    )
    # A killed save leaves no checkpoint-N, so any match is complete.
    trainer.train(resume_from_checkpoint=any(args.checkpoints.glob("checkpoint-*")))


if __name__ == "__main__":
    main()

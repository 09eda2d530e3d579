"""The examples in the README and the docs run, in page order, and all links resolve.

Examples that need GPUs, a launcher, a server or a compiler are covered by other tests.
"""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.rank_pool import run_in_subprocess
from torch import nn

import libckpt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SKIPPED_EXAMPLES = re.compile(r'"cuda:\d"|"nccl"|ckpt doctor|s3://')


def extract_examples(page):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [
        (language, code)
        for language, code in blocks
        if not SKIPPED_EXAMPLES.search(code) and (language == "python" or code.startswith("ckpt "))
    ]


def make_example_globals():
    """Creates the files that the examples assume, and returns their global variables."""
    model = nn.ModuleDict({"head": nn.Linear(4, 8)})
    optimizer = torch.optim.Adam(model.parameters())
    model.head(torch.ones(4)).sum().backward()
    optimizer.step()
    state = {"model": model, "optim": optimizer}
    weights, optimizer_state = model.state_dict(), optimizer.state_dict()
    os.mkdir("gpt2")
    safetensors.torch.save_file(weights, "gpt2/model.safetensors")
    torch.save({"model": weights, "optim": optimizer_state}, "checkpoint.pt")
    torch.save(nn.Linear(2, 2).state_dict(), "in.pt")
    for file, prefix in (("epoch=9.ckpt", "net."), ("last.ckpt", "model.")):
        state_dict = {prefix + name: value for name, value in weights.items()}
        torch.save({"state_dict": state_dict, "optimizer_states": [optimizer_state]}, file)
    return state | {
        "libckpt": libckpt,
        "os": os,
        "torch": torch,
        "state": state,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "lightning_module": nn.ModuleDict({"net": model}),
        "batches": {"position": 0},
        "path": "saved",
        "steps": 1000,
        "train_one_step": lambda: None,
    }


def set_up_cli_page(example_globals):
    libckpt.save(example_globals["state"], "runs/a/step-900")
    libckpt.save(example_globals["model"], "runs/weights")
    libckpt.save(example_globals["model"], "weights.safetensors", format="safetensors")


def set_up_sharding_page(example_globals):
    weight = nn.Parameter(torch.ones(1024, 512))
    # On one rank, the shard is the full tensor.
    example_globals.update(local_weight=weight, rank=0)


def set_up_lightning_page(example_globals):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class MyModule(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2, 1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    settings = {"max_epochs": 1, "logger": False, "callbacks": ModelCheckpoint(save_last=True)}
    example_globals.update(
        LightningModule=LightningModule,
        Trainer=Trainer,
        MyModule=MyModule,
        model=MyModule(),
        settings=settings | {"accelerator": "cpu", "devices": 1},
    )


def set_up_training_directories_page(example_globals):
    directory = Path("checkpoint-500")
    directory.mkdir()
    safetensors.torch.save_file(
        example_globals["model"].state_dict(), directory / "model.safetensors"
    )
    torch.save(example_globals["optimizer"].state_dict(), directory / "optimizer.pt")
    torch.save(example_globals["scheduler"].state_dict(), directory / "scheduler.pt")
    generators = {"python": random.getstate(), "numpy": np.random.get_state()}
    torch.save(generators | {"cpu": torch.get_rng_state()}, directory / "rng_state.pth")
    (directory / "trainer_state.json").write_text('{"global_step": 500}')


PAGE_SETUPS = {
    "training-directories": set_up_training_directories_page,
    "cli": set_up_cli_page,
    "sharding": set_up_sharding_page,
    "lightning": set_up_lightning_page,
}


def run_examples(page, directory):
    os.chdir(directory)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    example_globals = make_example_globals()
    PAGE_SETUPS.get(page.stem, lambda _: None)(example_globals)
    for language, code in extract_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), example_globals)
        else:
            subprocess.run(["sh", "-ec", code], check=True)


# tests/frameworks runs the examples of frameworks.md, which need more packages.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_examples(page) and page.name != "frameworks.md"],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, tmp_path):
    run_in_subprocess(run_examples, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

"""Schedulers are restored together with their optimizers."""

import pytest
import torch
from support.generated_runs import WarmUp
from support.lightning_training import Net, ShardedNet, fit_model
from torch.optim import lr_scheduler

SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    "nested": WarmUp,
    "none": None,
}


def fit_and_get_rates(
    directory,
    epoch_count,
    kind,
    scheduler,
    resume=None,
    order=1,
    new_base_lrs=None,
    reads_checkpoint=False,
):
    """Returns the final learning rates of the first and the last layer."""

    class GroupedNet(ShardedNet if kind == "model_parallel" else Net):
        def configure_optimizers(self):
            groups = [
                {"params": self.net[:3].parameters(), "lr": 1e-5},
                {"params": self.net[3].parameters(), "lr": 0.1},
            ]
            optimizer = torch.optim.Adam(groups[::order])
            make_scheduler = SCHEDULERS[scheduler]
            return [optimizer], [make_scheduler(optimizer)] if make_scheduler else []

        def on_load_checkpoint(self, checkpoint):
            assert not reads_checkpoint or "lr_schedulers" in dict(checkpoint)
            if new_base_lrs:
                checkpoint["lr_schedulers"][0]["base_lrs"] = new_base_lrs

        def on_train_end(self):
            self.end_snapshot = [
                group["lr"] for group in self.trainer.optimizers[0].param_groups[::order]
            ]

    return fit_model(directory, epoch_count, kind, resume, GroupedNet)[1]


@pytest.mark.parametrize("kind", ["ddp", "model_parallel"])
@pytest.mark.parametrize(("scheduler", "order"), [("lambda", -1), ("nested", 1)])
def test_resume_with_scheduler_matches_uninterrupted_rates(
    run_job, directory, kind, scheduler, order
):
    expected = run_job(fit_and_get_rates, 2, None, 4, kind, scheduler)
    run_job(fit_and_get_rates, 2, directory, 2, kind, scheduler)
    assert (
        run_job(fit_and_get_rates, 2, None, 4, kind, scheduler, directory / "last.ckpt", order)
        == expected
    )


@pytest.mark.parametrize("kind", ["ddp", "model_parallel"])
def test_resume_with_hook_that_edits_scheduler_applies_edit(run_job, directory, kind):
    run_job(fit_and_get_rates, 2, directory, 1, kind, "lambda")
    rates = run_job(
        fit_and_get_rates, 2, None, 2, kind, "lambda", directory / "last.ckpt", new_base_lrs=[4, 8]
    )
    assert rates == [[1, 2]] * 2


def test_resume_with_added_scheduler_starts_from_initial_state(run_job, directory):
    run_job(fit_and_get_rates, 1, directory, 1, "ddp", "none")
    assert run_job(fit_and_get_rates, 1, None, 2, "ddp", "lambda", directory / "last.ckpt") == [
        [5e-6, 0.05]
    ]


def test_resume_with_hook_that_reads_nested_scheduler_matches_uninterrupted_rates(
    run_job, directory
):
    expected = run_job(fit_and_get_rates, 1, None, 4, "ddp", "nested")
    run_job(fit_and_get_rates, 1, directory, 2, "ddp", "nested")
    path = directory / "last.ckpt"
    assert (
        run_job(fit_and_get_rates, 1, None, 4, "ddp", "nested", path, reads_checkpoint=True)
        == expected
    )

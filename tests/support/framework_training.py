"""Tiny Trainer and Accelerate jobs, for the ranks of a `RankPool`."""

import multiprocessing
import os
import signal
from pathlib import Path

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import libckpt.transformers
from libckpt._integration import directory
from support.rank_pool import PRELOADED_MODULES
from support.states import flip_bit

VOCABULARY_SIZE = 50

# The killed ranks are replaced often, and these imports take seconds.
multiprocessing.set_forkserver_preload(
    [
        *PRELOADED_MODULES,
        "deepspeed",  # Accelerate imports it to unwrap a model.
        "libckpt.accelerate",
        "libckpt.transformers",
        "peft",
        "torchao",  # PEFT imports it to create a LoRA layer.
        "trl.trainer.sft_trainer",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


def reset_accelerate():
    """Makes Accelerate's singletons describe the current process group, as a launcher would."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    transformers.logging.disable_progress_bar()


def enable_fsdp2(accelerator):
    """Accelerate selects FSDP only for GPUs. This makes the same selection for CPU ranks."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp_shard",))
    state = accelerator.state
    state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    state.parallelism_config = accelerate.ParallelismConfig(dp_shard_size=dist.get_world_size())
    state.device_mesh = mesh._unflatten(0, (mesh.size(),), ("dp_shard_cp",))


def make_model(seed=0):
    """Returns a GPT-2 with dropout and tied embeddings."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, n_positions=16, n_embd=16, n_layer=2, n_head=2
    )
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def make_tokenizer():
    from tokenizers import Tokenizer, models

    vocabulary = {f"t{index}": index for index in range(VOCABULARY_SIZE)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "t0")),
        eos_token="t0",
        pad_token="t0",
    )


def make_rows(row_count=24):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCABULARY_SIZE, (row_count, 8), generator=generator).tolist()
    return [{"input_ids": row, "labels": row} for row in tokens]


def make_lora_config():
    return peft.LoraConfig(
        r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )


class Fsdp2Trainer(libckpt.transformers.Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        enable_fsdp2(self.accelerator)
        self.is_fsdp_enabled = True


def make_trainer(output_directory, kind="full", trainer_options=None, seed=0, **arguments):
    """`kind` is "full", "lora", "sft", "fsdp2", "fsdp2-lora" or "upstream"."""
    reset_accelerate()
    arguments = {
        "output_dir": str(output_directory),
        "max_steps": 8,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "warmup_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
        "logging_strategy": "no",
        "ddp_find_unused_parameters": False,
    } | arguments
    model, rows, options = make_model(seed), make_rows(), dict(trainer_options or {})
    if kind == "sft":
        import datasets
        import trl

        class SFTTrainer(libckpt.transformers.CheckpointMixin, trl.SFTTrainer):
            pass

        datasets.disable_progress_bars()
        return SFTTrainer(
            model,
            trl.SFTConfig(**arguments, bf16=False, max_length=16),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=make_tokenizer(),
            **options,
        )
    if kind.endswith("lora"):
        model = peft.get_peft_model(model, make_lora_config())
    trainer_class = Fsdp2Trainer if kind.startswith("fsdp2") else libckpt.transformers.Trainer
    trainer_class = options.pop("trainer_class", trainer_class)
    return (transformers.Trainer if kind == "upstream" else trainer_class)(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=rows,
        eval_dataset=rows[:4],
        **options,
    )


def copy_full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def copy_training_state(model, optimizer):
    """Returns the unsharded parameters and optimizer state, by parameter name."""
    return {
        name.removeprefix("module."): {
            key: copy_full_tensor(tensor)
            for key, tensor in {"value": parameter, **optimizer.state.get(parameter, {})}.items()
        }
        for name, parameter in model.named_parameters()
    }


def kill_during_save(directory_name):
    """Sends SIGKILL to this rank once it has written its files for `directory_name`.

    At that point all tensors are on disk, but the checkpoint has not been committed.
    """
    write_files = directory.write_files

    def write_and_kill(path, contents, session):
        entries = write_files(path, contents, session)
        if directory_name in path:
            session.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return entries

    directory.write_files = write_and_kill


def run_trainer(output_directory, kind="full", resume=None, kill_at=None, seed=0, **arguments):
    """Trains, and returns the first step that ran, the final state and the learning rates."""
    if kill_at:
        kill_during_save(kill_at)
    trainer = make_trainer(output_directory, kind, seed=seed, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    state = copy_training_state(trainer.model, trainer.optimizer)
    return trainer._initial_global_step, state, trainer.lr_scheduler.get_last_lr()


def corrupt_optimizer_state(checkpoint):
    """Flips a bit in the stored data of one optimizer tensor, which leaves the index valid."""
    path = checkpoint / "training_state"
    with libckpt.open(path) as saved:
        name = next(name for name in saved if name.endswith("exp_avg") and saved[name].all())
        stored_bytes = saved[name].numpy().tobytes()[:32]
    part = next(part for part in path.glob("part-*") if stored_bytes in part.read_bytes())
    flip_bit(part, part.read_bytes().index(stored_bytes))


def list_checkpoint_names(output_directory):
    return sorted(path.name for path in Path(output_directory).glob("checkpoint*"))


def assert_ranks_killed(outcomes):
    assert all(isinstance(outcome.error, ChildProcessError) for outcome in outcomes), outcomes

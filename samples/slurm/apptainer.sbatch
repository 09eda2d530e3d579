#!/usr/bin/env bash
# Trains in an Apptainer container, once `ckpt doctor` has passed in that container.
#
#   sbatch samples/slurm/apptainer.sbatch IMAGE CHECKPOINT_DIRECTORY SCRIPT [ARGUMENT...]
#
# The image needs PyTorch and libckpt. Slurm starts one torchrun on each node, and that starts one
# rank for each GPU. This script is tested under Slurm, but not with Apptainer itself.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
set -euo pipefail
: "${3:?pass an image, a checkpoint directory and a script}"
image=$1
mkdir -p "$2"
directory=$(realpath "$2")
head_node=$(scontrol show hostnames | sed -n 1p)

# --nv mounts the host's driver. Do not add --cleanenv or --containall: the ranks need Slurm's
# variables and the host's /dev/shm.
launch() {
  srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    apptainer exec --nv --bind "$directory" "$image" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$head_node:$((20000 + SLURM_JOB_ID % 10000))" "$@"
}

launch --no-python ckpt doctor --device cuda --path "$directory"
launch "${@:3}"

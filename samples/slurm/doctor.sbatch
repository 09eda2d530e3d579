#!/usr/bin/env bash
# Checks a launch before a long job uses it. Copy that job's #SBATCH lines here.
#
#   sbatch samples/slurm/doctor.sbatch CHECKPOINT_DIRECTORY [OPTION...]
#
# The options go to `ckpt doctor`, such as --world-size 8 for the size that the trainer expects.
#
#SBATCH --job-name=doctor
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=10
set -euo pipefail
directory=${1:?pass the directory that the job will save to}

MASTER_ADDR=$(scontrol show hostnames | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

mkdir -p "$directory"
srun ckpt doctor --path "$directory" "${@:2}"

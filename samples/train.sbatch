#!/bin/bash
# Trains to completion across Slurm time limits. Run it from the repository's root:
#
#   sbatch samples/train.sbatch --steps 100000 --checkpoint /shared/runs/a
#
# Two minutes before the limit, Slurm sends SIGUSR1 to the ranks. They save at one step and exit
# with 75, and this script requeues the job. Allow time for two steps and two saves.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# srun starts the ranks itself. With torchrun in between, SIGUSR1 would not reach them, and after a
# SIGTERM they would have only 30 seconds. --wait ends the others when one rank has crashed.
srun --wait=120 bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
  "${PYTHON:-.venv/bin/python}" samples/train_ddp.py "$@"
status=$?
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

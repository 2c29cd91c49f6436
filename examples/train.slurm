#!/usr/bin/env bash
# From the repository's root: sbatch examples/train.slurm --model_name_or_path MODEL --train_file train.jsonl
#SBATCH --job-name=fine-tune
#SBATCH --nodes=2
# One task per GPU. --gpus-per-task=1 works too, but hides a node's other GPUs from NCCL, which may cost speed.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, the ranks get SIGUSR1: they finish their step and save. After SIGTERM, srun would take
# the step for cancelled, and wait only half a minute.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

source .venv/bin/activate
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# The folder must be on a filesystem that all nodes share. A requeued job keeps its id, and so its folder.
srun python train.py --deepspeed ds_configs/zero3.json --global_batch_size 128 \
    --output_dir "runs/job-$SLURM_JOB_ID" --resume_from_checkpoint latest --save_total_limit 2 "$@"
status=$?

# 138 is a run that was stopped by SIGUSR1, and has more to do.
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

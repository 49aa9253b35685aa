#!/usr/bin/env bash
# An example of one run on several nodes, a task for each GPU. It has not been run on a cluster.
#
#   sbatch scripts/slurm.sbatch scenarios/ddp_vs_fsdp.toml
#
# Submit it from a folder that every node sees: the ranks meet through a file in --out, and read
# the scenario and the binary from here.
#SBATCH --job-name=parity
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00
set -euo pipefail

# Rank 0 runs on the first node. It listens at this address, judges and reports.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each task sees all of its node's GPUs, and takes the one of its local rank.
srun --gpu-bind=none "${PARITY:-target/release/parity}" run "$@" --transport nccl \
    --address "${nodes[0]}" --out "$SLURM_SUBMIT_DIR/parity-out/$SLURM_JOB_ID"

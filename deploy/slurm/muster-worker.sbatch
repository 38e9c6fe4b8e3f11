#!/bin/bash
# Has Muster launch a trainer: a muster-worker on each node, and musterd beside the first.
#
#   sbatch --nodes 4 muster-worker.sbatch --tp 2 --ep 8 -- python train.py
#   muster status --job .muster/JOBID
#
# The arguments are those of `muster run`. Each GPU gets a worker. On CPUs, submit it with
# `--gres none --cpus-per-task N` for N workers a node.
#
#SBATCH --job-name=muster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

workers=${SLURM_GPUS_ON_NODE:-${SLURM_CPUS_PER_TASK:-1}}

# exec: signals for this script reach srun, which stays while the workers save.
# --cpus-per-task: in Slurm 22.05 and 23, srun does not inherit it.
# --wait: agents end together, so if one goes early, the others would wait for it in vain.
# --fresh: a requeued job sets its last run's record aside, even if that is unfinished.
exec srun --wait=60 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
  muster run --world $((SLURM_JOB_NUM_NODES * workers)) --nproc "$workers" \
  ${SLURM_GPUS_ON_NODE:+--device cuda} --listen 0.0.0.0:0 --fresh "$@"

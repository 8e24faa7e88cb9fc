#!/usr/bin/env bash
# Labels every scene of a directory that has no labels yet.
#
#   sbatch cluster_configs/nightly.sbatch SCENES LABELS [OPTION...]
#
# Add --cluster cluster_configs/slurm.yaml to spread the scenes over more jobs, or --apply MODEL.json to keep
# the classes from night to night. To run it every night, put the line in `scrontab -e` or cron.
# If the job is killed or requeued, the next one goes on from where it stopped.
#SBATCH --job-name=distseg-nightly
#SBATCH --dependency=singleton
#SBATCH --cpus-per-task=2
#SBATCH --mem=3G
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --output=distseg-nightly-%j.log
#SBATCH --open-mode=append
set -euo pipefail
scenes=$1 labels=$2
shift 2

# distseg reads its cores and memory from SLURM. It exits with 3 if some scenes failed; LABELS/summary.jsonl says why.
exec distseg batch "$scenes"/* -o "$labels" --tables "$@"

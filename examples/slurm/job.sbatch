#!/bin/bash
#SBATCH --job-name=primes
#SBATCH --array=1-4
#SBATCH --time=00:05:00
#SBATCH --mem=100M
#SBATCH --output=logs/%x-%a.out

limit=$(sed -n "${SLURM_ARRAY_TASK_ID}p" limits.txt)
mkdir -p results
awk -v limit="$limit" -f primes.awk >"results/$limit.txt"
echo "counted the primes below $limit"

#!/bin/bash
# Rendered from cluster.yaml. To keep edits of this file, use `specgen render --merge`.
# Submit it from the folder that you would launch train.py in; flags are passed on.
#SBATCH --job-name="cluster"
#SBATCH --partition="gpu"
#SBATCH --account="vision"
#SBATCH --time="4:00:00"
#SBATCH --nodes="2"
#SBATCH --ntasks-per-node="4"
#SBATCH --gpus-per-node="4"
#SBATCH --cpus-per-task="4"
#SBATCH --mem="64G"
#SBATCH --signal="B:USR1@120"
#SBATCH --open-mode="append"
#SBATCH --comment="digits on two nodes"
#SBATCH --mail-type="END,FAIL"
#SBATCH --requeue

set -e
export PATH="$PWD/.venv/bin:$PATH"
set +e

# Slurm runs a copy of this file, so ask it where the original and train.py lie.
# Its answer may end with the flags.
submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
script="$(dirname "${submitted%" $*"}")/train.py"

if [ -n "$SLURM_CPUS_PER_TASK" ]; then  # Some versions of srun do not inherit it.
    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}"
export STOPPED_EXIT_CODE=75

# The first task to exit leaves the others a minute, so that their status counts too.
srun --kill-on-bad-exit=0 --wait=60 python "$script" "$@" &
step=$!

# Pass Slurm's warning on to the tasks, and stay until they have saved.
trap 'kill -USR1 "$step"' USR1 TERM
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
status=$?

if [ "$status" -ne "$STOPPED_EXIT_CODE" ]; then
    exit "$status"
fi
# A job that was cancelled, or that Slurm requeues by itself, is no longer running.
if [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi

#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch/slurm_gpu.sh [--dry-run] [--python=PATH] [SBATCH_OPTION...] COMMAND [FLAG...]

Submits an agent-rl command. The processes on a node share its GPUs evenly; mesh.tensor stays within a process.

  launch/slurm_gpu.sh --nodes=2 --partition=gpu train --config=sokoban_qwen3_4b --workdir=runs/a

Options of sbatch are written --name=value, and replace these defaults:
  --nodes=1 --gpus-per-node=8 --ntasks-per-node=1 --time=24:00:00 --signal=TERM@900

Training saves and exits on that signal, so leave time for a step and a save. The same command resumes.
--python defaults to the python on the PATH. --dry-run prints the job and submits nothing.
END
}

fail() {
  echo "Error: $1" >&2
  exit 2
}

python=python dry_run='' tasks=1
sbatch=(sbatch --job-name=agent_rl --nodes=1 --gpus-per-node=8 --time=24:00:00 --signal=TERM@900)
sbatch+=(--exclusive --requeue --open-mode=append)
while [[ ${1:-} == -* ]]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --python=*) python=${1#*=} ;;
    -h | --help) usage && exit ;;
    --ntasks-per-node=*) tasks=${1#*=} ;;
    --ntasks*) fail "$1 cannot be set. Use --nodes and --ntasks-per-node." ;;
    --?*) sbatch+=("$1") ;;
    *) fail "Write $1 in its long form, --name=value." ;;
  esac
  shift
done
case ${1:-} in
  train | evaluate | collect | export) ;;
  *) fail "Name train, evaluate, collect or export, not '${1:-}'. Options before it are written --name=value." ;;
esac
found=$(command -v "$python") || fail "There is no $python. Activate the environment, or give --python=PATH."
[[ $tasks =~ ^[1-9][0-9]*$ ]] || fail "--ntasks-per-node takes a number of processes, not '$tasks'."
sbatch+=("--ntasks-per-node=$tasks")

job() {
  cat <<'END'
#!/usr/bin/env bash
set -euo pipefail
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export AGENT_RL_COORDINATOR=$first:$((20000 + SLURM_JOB_ID % 10000))
export AGENT_RL_HOST_COUNT=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
# shellcheck disable=SC2016  # Each task expands its own number.
exec srun --ntasks-per-node="$SLURM_NTASKS_PER_NODE" --cpu-bind=none --label \
  bash -c 'AGENT_RL_HOST_INDEX=$SLURM_PROCID exec "$@"' agent-rl \
END
  printf ' '
  printf ' %q' "$found" -u -m agent_rl "$@"
  echo
}

if [[ $dry_run ]]; then
  printf '%q ' "${sbatch[@]}"
  echo "<<'END_OF_JOB'"
  job "$@"
  echo END_OF_JOB
else
  command -v sbatch >/dev/null || fail 'sbatch is not on the PATH. Run this on a login node.'
  job "$@" | "${sbatch[@]}"
fi

#!/usr/bin/env bash
# shellcheck disable=SC2016  # What is in single quotes is for the workers to expand.
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch/tpu_pod.sh --name=TPU --zone=ZONE [--project=PROJECT] [--extras=LIST] [--cache=gs://FOLDER] [--dry-run] ACTION

Acts on every worker of a Cloud TPU slice that exists already. ACTION is one of:
  install          Copy this checkout, without what git ignores, to ~/agent_rl and install it
  train FLAG...    Start agent-rl train in the background; so for evaluate, collect and export
  logs             Show the end of each worker's output
  stop             Send SIGTERM, on which training saves and exits

--extras names extras to install beside tpu and gcs. --cache keeps compiled programs where all workers find them.
--dry-run prints the commands and runs none.
END
}

fail() {
  echo "Error: $1" >&2
  exit 2
}

name='' zone='' project='' extras=tpu,gcs cache='' dry_run=''
while [[ ${1:-} == -* ]]; do
  case $1 in
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --extras=*) extras+=,${1#*=} ;;
    --cache=*) cache=${1#*=} ;;
    --dry-run) dry_run=1 ;;
    -h | --help) usage && exit ;;
    *) fail "Unknown option $1. See --help; the flags of agent-rl go after the action." ;;
  esac
  shift
done
[[ $name && $zone && $# -gt 0 ]] || fail 'Give --name=TPU, --zone=ZONE and an action. See --help.'
[[ $extras =~ ^[a-z,]+$ ]] || fail '--extras takes names with commas between them, like endpoint,wandb.'
[[ $dry_run ]] || command -v gcloud >/dev/null || fail 'gcloud is not on the PATH. Install the Google Cloud CLI.'

# Prints its arguments so that a shell reads them back unchanged.
quoted() {
  local word escape="'\\''"
  for word; do
    if [[ $word =~ ^[A-Za-z0-9_./:=,@-]+$ ]]; then printf '%s ' "$word"; else printf "'%s' " "${word//\'/$escape}"; fi
  done
}

on_all() {
  local call=(gcloud compute tpus tpu-vm "$@" --worker=all "--zone=$zone" ${project:+"--project=$project"})
  if [[ $dry_run ]]; then quoted "${call[@]}" && echo; else "${call[@]}"; fi
}

# After a reboot the recorded process id may be another program's.
running='pid=$(cat ~/agent_rl/pid 2>/dev/null) && grep -qs agent_rl "/proc/$pid/cmdline"'
idle="if $running; then echo 'agent-rl is still running here. Stop it first.' >&2; exit 1; fi"

install() {
  local checkout file
  checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  archive=agent_rl.tar.gz
  if [[ ! $dry_run ]]; then
    archive=$(mktemp)
    trap 'rm -f "$archive"' EXIT
    git -C "$checkout" ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
      if [[ -e $checkout/$file ]]; then printf '%s\0' "$file"; fi
    done | tar -czf "$archive" -C "$checkout" --null -T -
  fi
  on_all scp "$archive" "$name:agent_rl.tar.gz"
  # The images' own Python is too old, so uv fetches one.
  on_all ssh "$name" "--command=set -e; $idle
rm -rf ~/agent_rl/code; mkdir -p ~/agent_rl/code; cd ~/agent_rl; tar -xzf ~/agent_rl.tar.gz -C code
[ -x tools/bin/uv ] || python3 -m pip install --quiet --target tools uv
[ -d venv ] || tools/bin/uv venv --python 3.12 venv
tools/bin/uv pip install --quiet --python venv/bin/python --editable './code[$extras]'"
}

start() {
  on_all ssh "$name" "--command=set -e; $idle
[ -x ~/agent_rl/venv/bin/python ] || { echo 'Run the action install first.' >&2; exit 1; }
cd ~/agent_rl/code; set -a; [ ! -f ../variables ] || . ../variables; AGENT_RL_COORDINATOR=auto
${cache:+JAX_COMPILATION_CACHE_DIR=$(quoted "$cache")}
nohup ../venv/bin/python -u -m agent_rl $(quoted "$@")>>../log 2>&1 </dev/null &
echo \$! >../pid"
}

case $1 in
  train)
    [[ " $* " =~ \ --workdir[=\ ](gs://|/) || " $* " == *' --check '* ]] ||
      fail 'Give a --workdir that all workers share: gs://BUCKET/RUN, or the full path of a mount.'
    start "$@"
    ;;
  evaluate | collect | export) start "$@" ;;
  install | logs | stop)
    [[ $# -eq 1 ]] || fail "$1 takes no arguments, and options go before it."
    case $1 in
      install) install ;;
      logs) on_all ssh "$name" '--command=tail -n 40 ~/agent_rl/log | sed "s/^/$(hostname): /"' ;;
      stop) on_all ssh "$name" "--command=if $running; then kill -TERM \$pid; fi" ;;
    esac
    ;;
  *) fail "Unknown action $1. See --help." ;;
esac

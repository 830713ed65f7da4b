# What .ci/run and .ci/slow share: timed phases, of which one that fails does not stop the next.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
times=()
failed=()

# phase NAME COMMAND...
phase() {
  local TIMEFORMAT='%0R %0U %0S' seconds wall user system verdict=passed
  echo "== $1"
  set +e
  { seconds=$({ time { (set -e && "${@:2}" >&3 2>&4); }; } 2>&1); } 3>&1 4>&2
  (($? == 0)) || verdict=FAILED
  set -e
  [[ $verdict == passed ]] || failed+=("$1")
  read -r wall user system <<<"$seconds"
  times+=("$(printf '%-12s %s %6d s, %6d s of CPU' "$1" $verdict "$wall" $((user + system)))")
  echo "== ${times[-1]}"
}

# Prints every phase's time, and fails if one did.
finish() {
  printf '%s\n' "" "${times[@]}" "In all: $SECONDS s"
  ((${#failed[@]} == 0))
}

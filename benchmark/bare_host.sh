#!/usr/bin/env bash
# The suite on a GPU host that has torch, Triton, transformers and pytest, but neither Baton nor a network.
#
#   benchmark/bare_host.sh wheels                                where there is a network: fills wheels/
#   benchmark/bare_host.sh --budget 540 --json results.json      on the host; again, to go on from there
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

if [ "${1:-}" = wheels ]; then
  platforms=(--platform manylinux2014_x86_64)
  for glibc in 5 17 24 26 27 28 31 34; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
  rm -f "$root"/wheels/*.whl  # two versions of one package would stop the install
  exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "${2:-3.12}" "${platforms[@]}" \
    --dest "$root/wheels" --constraint "$root/constraints.txt" --requirement "$root/benchmark/bare_host.txt"
fi

# The host's own packages stay as they are.
site=$root/build/bare-host
if ! compgen -G "$root/wheels/*.whl" >/dev/null; then
  echo "error: $root/wheels is empty; run '$0 wheels' where there is a network, and bring that folder." >&2
  exit 2
elif ! [ "$site/.installed" -nt "$root/wheels" ]; then
  rm -rf "$site"
  "$python" -m pip install --quiet --no-index --no-deps --target "$site" "$root"/wheels/*.whl
  touch "$site/.installed"
fi
export PYTHONPATH=$site:$root:$root/python:$root/sgl-kernel${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m benchmark.suite "$@"

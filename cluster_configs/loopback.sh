#!/usr/bin/env bash
# Runs a Dask scheduler and worker processes on this machine, for this user alone, until Ctrl-C.
#
#   cluster_configs/loopback.sh [WORKER_COUNT] [MEMORY_PER_WORKER] [PORT]
#   distseg segment scene.tif -o labels.tif --cluster loopback.yaml
#
# While it runs, loopback.yaml in the current directory names the scheduler's address and its TLS key.
set -euo pipefail -o noclobber
worker_count=${1:-2}
memory_limit=${2:-4GB}
port=${3:-8786}
cluster_file=$PWD/loopback.yaml
if [ -e "$cluster_file" ]; then
    echo "$cluster_file exists; remove it, or run this script in another directory." >&2
    exit 1
fi

# Every user of a machine can connect to its loopback ports, so the cluster accepts only the holder of a new key.
private_directory=$(mktemp -d)
key=$private_directory/key.pem
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private_directory" "$cluster_file"' EXIT
python -c 'from distributed import Security; s = Security.temporary(); print(s.tls_ca_file + s.tls_worker_key)' >"$key"
cat >"$cluster_file" <<END
type: scheduler
address: tls://127.0.0.1:$port
direct_to_workers: true
security:
  tls_ca_file: $key
  tls_client_cert: $key
  tls_client_key: $key
END

# Dask always starts HTTP servers without authentication, so they get a loopback address and no routes.
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='[]' DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'
options=(--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0
    --preload distseg.runtime.distributed.tls_isolation
    --protocol tls --tls-ca-file "$key" --tls-cert "$key" --tls-key "$key")
dask scheduler --port "$port" "${options[@]}" &
dask worker "tls://127.0.0.1:$port" --nworkers "$worker_count" --nthreads 1 --memory-limit "$memory_limit" \
    --local-directory "$private_directory" "${options[@]}" &
wait -n

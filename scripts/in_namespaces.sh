#!/usr/bin/env bash
# Segments an image on three workers and a scheduler, each in a network namespace of its own, and checks that the
# labels and the model equal a single process's. It needs root and iproute2. The namespaces reach only each other.
#
#   scripts/in_namespaces.sh IMAGE [OPTION...]
set -euo pipefail
image=$1 name=distseg$$ work_directory=$(mktemp -d)
shift
clean_up() {
    kill $(jobs -p) 2>/dev/null || true
    wait
    for node in 1 2 3 4; do ip netns delete "$name-$node" 2>/dev/null || true; done
    rm -rf "$work_directory"
}
trap clean_up EXIT

for node in 1 2 3 4; do
    ip netns add "$name-$node"
    ip -n "$name-$node" link set lo up
done
ip -n "$name-1" link add bridge0 type bridge
ip -n "$name-1" address add 10.77.0.1/24 dev bridge0
ip -n "$name-1" link set bridge0 up
ip netns exec "$name-1" dask scheduler --host 10.77.0.1 --dashboard-address 127.0.0.1:0 2>"$work_directory/1.log" &
for node in 2 3 4; do
    ip -n "$name-1" link add "to$node" type veth peer name eth0 netns "$name-$node"
    ip -n "$name-1" link set "to$node" master bridge0 up
    ip -n "$name-$node" address add "10.77.0.$node/24" dev eth0
    ip -n "$name-$node" link set eth0 up
    ip netns exec "$name-$node" dask worker tcp://10.77.0.1:8786 --host "10.77.0.$node" \
        --dashboard-address 127.0.0.1:0 --nthreads 1 --memory-limit 3GB 2>"$work_directory/$node.log" &
done
ip netns exec "$name-1" python -c \
    'import distributed; distributed.Client("10.77.0.1:8786", timeout=60).wait_for_workers(3, timeout=60)'

ip netns exec "$name-1" distseg segment "$image" -o "$work_directory/distributed.tif" --scheduler tcp://10.77.0.1:8786 --quiet "$@"
distseg segment "$image" -o "$work_directory/single.tif" --quiet "$@"
cmp "$work_directory/distributed.tif" "$work_directory/single.tif"
cmp "$work_directory/distributed.model.json" "$work_directory/single.model.json"
echo "Three workers in three namespaces gave the labels and the model of one process."

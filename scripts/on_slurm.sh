#!/usr/bin/env bash
# Starts a SLURM of one node on loopback, runs cluster_configs/slurm.yaml and nightly.sbatch on it as they are,
# and checks their labels against a single process's. It needs root, and Debian's slurmctld, slurmd,
# slurm-client, munge and iproute2. All of it runs in a network namespace that has only loopback.
#
#   scripts/on_slurm.sh IMAGE [OPTION...]
set -euo pipefail
if [ -z "${DISTSEG_UNSHARED:-}" ]; then
    DISTSEG_UNSHARED=1 exec unshare --net --uts "$0" "$@"
fi
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with no other address than 127.0.0.1, getaddrinfo finds no host

image=$(realpath "$1") configs=$(realpath "$(dirname "$0")/../cluster_configs") work_directory=$(mktemp -d)
shift
trap 'scancel --me || true; kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work_directory"' EXIT
cd "$work_directory"
chmod 755 .
mkdir state spool scenes
export SLURM_CONF=$work_directory/slurm.conf
cat >slurm.conf <<EOF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work_directory/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
mungekey --create --keyfile munge.key
munged --foreground --force --socket "$work_directory/munge.socket" --key-file munge.key --pid-file munge.pid \
    --seed-file munge.seed 2>munge.log &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
timeout 60 sh -c 'until sinfo --noheader 2>/dev/null | grep -q idle; do sleep 0.5; done'

distseg segment "$image" -o single.tif --quiet "$@"
distseg segment "$image" -o jobs.tif --cluster "$configs/slurm.yaml" --quiet "$@"
cmp single.tif jobs.tif
echo "slurm.yaml gave the labels of one process, on $(ls distseg-logs/*.err | wc -l) jobs."

for name in a b; do ln -s "$image" "scenes/$name.${image##*.}"; done
sbatch --wait --quiet "$configs/nightly.sbatch" scenes local "$@"
sbatch --wait --quiet "$configs/nightly.sbatch" scenes distributed --cluster "$configs/slurm.yaml" "$@"
for labels in {local,distributed}/{a,b}.tif; do cmp single.tif "$labels"; done
echo "nightly.sbatch gave them too, by itself and with slurm.yaml."

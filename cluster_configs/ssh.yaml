# A scheduler on the first host and a worker on each of the others, started over SSH and ended with the run.
#
#   distseg segment scene.tif -o labels.tif --cluster cluster_configs/ssh.yaml
#
# The keys are those of distributed.SSHCluster; install distseg with its [cluster] extra.
# Every host needs distseg, the input and the output directory under the same paths, and a login by key.
# Each run makes a TLS key, and keeps it beside the output while it lasts.
type: ssh
hosts: [localhost, localhost, localhost]
scheduler_options:
  host: 127.0.0.1     # with other hosts, the address by which they reach the first
worker_options:
  host: 127.0.0.1     # with other hosts, remove this, or name an `interface`
  nthreads: 1
  memory_limit: 2GB
# connect_options:    # ~/.ssh/config and known_hosts apply too
#   username: me
#   client_keys: [~/.ssh/id_ed25519]
# remote_python: /opt/distseg/bin/python

# Worker processes on this machine, on loopback and with a TLS key made for the run. Threads, the default, are a little
# faster; processes help with a reader that holds the GIL, and survive one that crashes.
#
#   distseg segment scene.tif -o labels.tif --cluster cluster_configs/local.yaml
#
# The keys are those of distributed.LocalCluster.
type: local
n_workers: 2
threads_per_worker: 1
# memory_limit: 4GB                      # For each worker. By default they share 80% of the free memory.
# dashboard_address: 127.0.0.1:8787      # Enables Dask's dashboard, which every user of this machine can open.

# Workers as SLURM jobs. The scheduler runs where you start distseg, and the jobs end with the run.
#
#   distseg segment scene.tif -o labels.tif --cluster cluster_configs/slurm.yaml
#
# The keys are those of dask_jobqueue.SLURMCluster; install distseg with its [cluster] extra.
# Workers need this Python, the input and the output directory under the same paths.
type: slurm
n_workers: 2          # jobs, each of one worker process
cores: 1              # for each; few large workers are faster than many small ones
memory: 2GB           # for each; in all, give about three times the image's uncompressed size
walltime: 04:00:00    # a job that ends early is submitted again
log_directory: distseg-logs
worker_timeout: 3600  # seconds in the queue before the run gives up

# queue: compute
# account: my-project
# interface: ib0      # the network for scheduler and workers; by default that of the host's name
# job_script_prologue: [module load gdal]
# job_extra_directives: [--constraint=avx512]
# security: false     # by default each run makes a TLS key, and keeps it beside the output while it lasts

# Workers as PBS or Torque jobs. The scheduler runs where you start distseg, and the jobs end with the run.
#
#   distseg segment scene.tif -o labels.tif --cluster cluster_configs/pbs.yaml
#
# The keys are those of dask_jobqueue.PBSCluster, and slurm.yaml explains those that the two share.
type: pbs
n_workers: 4
cores: 8
memory: 32GB
walltime: 04:00:00
log_directory: distseg-logs
worker_timeout: 3600

# queue: workq
# account: my-project
# resource_spec: nodes=1:ppn=8,mem=32gb   # for Torque; the default is PBS Pro's select=1:ncpus=8:mem=...

# One SLURM job, and so one worker, for each GPU. SLURM sets CUDA_VISIBLE_DEVICES, so each worker sees only its own.
#
#   distseg segment scene.tif -o labels.tif --device cuda --cluster cluster_configs/slurm-gpu.yaml
#
# Install distseg with its [cluster] and [cuda] extras. slurm.yaml explains the keys that the two files share.
type: slurm
n_workers: 4          # The number of GPUs. Several jobs may share a node.
processes: 1          # Two processes in one job would share its GPU.
cores: 8              # These threads read the image and compute the features for one GPU.
memory: 64GB          # Host memory for each job.
walltime: 01:00:00
job_extra_directives: [--gres=gpu:1]   # A type can be named too, as in --gres=gpu:h100:1.
log_directory: distseg-logs
worker_timeout: 3600

# queue: gpu
# account: my-project
# interface: ib0
# job_script_prologue: [module load cuda]

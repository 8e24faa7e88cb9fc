# A scheduler that is already running, with TLS. Without TLS, --scheduler ADDRESS is enough.
#
#   distseg segment scene.tif -o labels.tif --cluster cluster_configs/scheduler.yaml
#
# The keys are those of distributed.Client and, under `security`, of distributed.Security.
type: scheduler
address: tls://127.0.0.1:8786
# scheduler_file: scheduler.json   # instead of the address
security:
  tls_ca_file: ca.pem
  tls_client_cert: client.pem
  tls_client_key: client.key
direct_to_workers: true            # faster; remove it if only the scheduler can be reached from here
worker_timeout: 600

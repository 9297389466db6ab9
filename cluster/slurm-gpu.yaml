# formlets encode INPUT -o RUN.zarr --device gpu --cluster cluster/slurm-gpu.yaml [--workers N]
# Like slurm.yaml, but each job is one worker with one card and eight threads.
workers: 2
slurm:
  cores: 8
  processes: 1
  memory: 16GB
  walltime: "04:00:00"
  log_directory: formlets-logs
  job_extra_directives: ["--gres=gpu:1"]
  worker_extra_args: ["--resources", "GPU=1"]
tls:
  ca: tls/cert.pem
  cert: tls/cert.pem
  key: tls/key.pem

# formlets encode INPUT -o RUN.zarr --cluster cluster/slurm.yaml [--workers N]
# The command starts a scheduler where it runs, and submits the workers as jobs. It replaces each before its
# walltime is up, and cancels them as they run out of work.
workers: 4
# Arguments of dask_jobqueue.SLURMCluster. These describe one job.
slurm:
  cores: 1
  processes: 1
  memory: 2GB
  walltime: "04:00:00"
  log_directory: formlets-logs
  # queue: normal
  # account: my-project
  # interface: ib0
# Made by make_certificates.py, on a disk that the nodes share. Paths start from this file's folder.
tls:
  ca: tls/cert.pem
  cert: tls/cert.pem
  key: tls/key.pem

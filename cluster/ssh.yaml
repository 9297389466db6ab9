# formlets encode INPUT -o RUN.zarr --cluster cluster/ssh.yaml
# Each host needs formlets, the input, the store and the TLS files, all at the same paths as here.
# Arguments of dask.distributed.SSHCluster. The first host runs the scheduler, and the others workers.
ssh:
  hosts: [node1, node1, node2, node3]
  worker_options:
    n_workers: 4
    nthreads: 1
  # remote_python: /opt/formlets/bin/python
  # connect_options: {username: me}
# Made by make_certificates.py. Paths start from this file's folder.
tls:
  ca: tls/cert.pem
  cert: tls/cert.pem
  key: tls/key.pem

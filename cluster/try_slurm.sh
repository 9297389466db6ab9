#!/bin/sh
# Start a one-node SLURM in a temporary folder, and run a job through formlets.sbatch and slurm.yaml.
# The workers' walltime is one minute, so the run has to outlive them several times over. It takes about six minutes.
# For a throwaway Debian machine, as root, with formlets on the PATH:
#   apt-get install slurm-wlm munge iproute2 && cluster/try_slurm.sh
set -eu

# SLURM's daemons listen on every interface, so they get a network of their own that has only loopback.
if [ -z "${IN_OWN_NETWORK:-}" ]; then
    IN_OWN_NETWORK=1 exec unshare --net "$0"
fi
ip link set lo up
# Name lookups skip loopback unless there is some other address.
ip address add 192.0.2.1/32 dev lo

here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'kill $(cat "$work"/*.pid) 2>/dev/null; sleep 1; rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
mkdir state spool

node=$(hostname -s)
export SLURM_CONF="$work/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=trial
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=127.0.0.1 CPUs=3 RealMemory=16000
PartitionName=trial Nodes=ALL Default=YES State=UP
CONF
mungekey --create --keyfile munge.key
munged --key-file="$work/munge.key" --socket="$work/munge.socket" --pid-file="$work/munge.pid" \
    --log-file="$work/munge.log" --seed-file="$work/munge.seed"
slurmctld
slurmd

sed 's/walltime: .*/walltime: "00:01:00"/' "$here/slurm.yaml" > slurm.yaml
python "$here/make_certificates.py" tls
cells=$(python -c "import formlets; print(formlets.sample('cells'))")
set -- encode "$cells" --method best -k 32
export DASK_JOBQUEUE__SLURM__INTERFACE=lo
timeout 900 sbatch --wait "$here/formlets.sbatch" "$@" -o run.zarr --cluster slurm.yaml --workers 2 || {
    tail -n 20 ./*.log formlets-logs/*
    exit 1
}
cat formlets-*.log
joined=$(cat formlets-logs/* | grep -c 'Registered to: *tls://')
echo "Workers that joined over TLS, two at a time: $joined"
[ "$joined" -gt 6 ] || { echo "The run was too quick to outlive three generations of workers."; exit 1; }
formlets "$@" -o uninterrupted.zarr
diff -r run.zarr uninterrupted.zarr
echo "The store is the same as that of an uninterrupted run."

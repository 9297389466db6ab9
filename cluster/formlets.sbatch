#!/bin/sh
# Run the command itself as a job, so that you can log out. With formlets on the PATH:
#   sbatch cluster/formlets.sbatch encode INPUT -o RUN.zarr --cluster cluster/slurm.yaml
# If the job runs out of time, submit it again: it resumes.
#SBATCH --job-name=formlets
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=08:00:00
#SBATCH --output=formlets-%j.log
exec formlets "$@"

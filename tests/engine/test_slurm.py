"""SLURM job expiry and resubmission, with fake SLURM commands that start local processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import xarray
import yaml

import formlets
from formlets.coding import encode_stage, planning
from formlets.engine import cluster, slurm

pytestmark = pytest.mark.slow

# A job is a process group, and its id is that group's number.
COMMANDS = {
    "sbatch": 'cp "$1" "$JOBS/$$.sh"; setsid sh "$JOBS/$$.sh" >/dev/null 2>&1 </dev/null & '
    'touch "$JOBS/$!.job"; echo $!',
    "scancel": 'kill -9 -"$1" 2>/dev/null; touch "$JOBS/$1.cancelled"',
    "squeue": 'for job in "$JOBS"/*.job; do id=$(basename "$job" .job); '
    'grep -qs "^State:.[RSD]" "/proc/$id/status" && echo "$id RUNNING"; done; true',
}


@pytest.fixture
def job_directory(tmp_path, monkeypatch):
    """The directory in which the fake commands create a file for each started or cancelled job."""
    if sys.platform != "linux":
        pytest.skip("the fake SLURM commands need Linux")
    (directory := tmp_path / "jobs").mkdir()
    for name, script in COMMANDS.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JOBS", str(directory))
    monkeypatch.setattr(slurm, "QUERY_INTERVAL", 0.2)
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.2)
    script = Path(__file__).parents[2] / "cluster" / "make_certificates.py"
    subprocess.run([sys.executable, script, tmp_path / "tls"], check=True)
    yield directory
    for job in directory.glob("*.job"):
        subprocess.run([directory / "scancel", job.stem], check=True)


def write_config(directory, workers, **options):
    job = {
        "cores": 1,
        "memory": "2GB",
        "interface": "lo",
        "nanny": False,
        "log_directory": str(directory / "logs"),
    }
    files = {"ca": "tls/cert.pem", "cert": "tls/cert.pem", "key": "tls/key.pem"}
    (directory / "slurm.yaml").write_text(
        yaml.safe_dump({"workers": workers, "slurm": job | options, "tls": files})
    )
    return directory / "slurm.yaml"


def test_ended_jobs_are_resubmitted(job_directory, animals, tmp_path, monkeypatch):
    options = {"method": "fast", "k": 3}
    expected = formlets.encode(animals[:12], workers=1, **options)
    monkeypatch.setattr(planning, "_MAX_ROWS", 1)
    original = encode_stage._make_encode_job

    def cancel_jobs_and_build_task(partition, shards):
        if partition.rows.start in (4, 8):
            for job in job_directory.glob("*.job"):
                subprocess.run([job_directory / "scancel", job.stem], check=True)
        return original(partition, shards)

    monkeypatch.setattr(encode_stage, "_make_encode_job", cancel_jobs_and_build_task)
    run = formlets.encode(animals[:12], cluster=write_config(tmp_path, 1, walltime="04:00:00"), **options)
    xarray.testing.assert_identical(run, expected)
    assert len([*job_directory.glob("*.job")]) == 3
    assert all(
        "--lifetime 13785s --lifetime-stagger 300s" in job.read_text() for job in job_directory.glob("*.sh")
    )


def test_surplus_jobs_are_cancelled(job_directory, animals, tmp_path, monkeypatch):
    original = cluster.ClusterBackend._fetch_result
    cancelled = []
    monkeypatch.setattr(
        cluster.ClusterBackend,
        "_fetch_result",
        lambda *args: cancelled.append(len([*job_directory.glob("*.cancelled")])) or original(*args),
    )
    # Only the first job ever starts its worker.
    prologue = [f"mkdir {job_directory}/first || sleep 100"]
    formlets.encode(animals[:1], cluster=write_config(tmp_path, 3, job_script_prologue=prologue), k=2)
    assert cancelled[-1] == 2


def test_run_fails_if_jobs_never_connect(job_directory, animals, tmp_path):
    with pytest.raises(formlets.FormletsError, match=r"they do not connect\. See their logs in .*logs"):
        formlets.encode(animals[:1], cluster=write_config(tmp_path, 1, job_script_prologue=["exit 1"]))
    assert len([*job_directory.glob("*.job")]) == 3


@pytest.mark.parametrize(
    ("walltime", "seconds"),
    [("30", 1800), (30, 1800), ("2:30", 150), ("04:00:00", 14_400), ("1-2", 93_600), ("1-0:30", 88_200)],
)
def test_workers_retire_before_walltime(walltime, seconds):
    _, lifetime, _, stagger = slurm.build_lifetime_arguments({"walltime": walltime})
    assert 0.7 * seconds < float(lifetime[:-1]) + float(stagger[:-1]) < seconds - 15


def test_sexagesimal_yaml_walltime_is_rejected():
    with pytest.raises(formlets.FormletsError, match="in quotes"):
        slurm.build_lifetime_arguments(yaml.safe_load("walltime: 4:00:00"))
    assert slurm.build_lifetime_arguments({"walltime": "5", "worker_extra_args": ["--lifetime", "1m"]}) == []

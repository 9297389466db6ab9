"""The manual's examples run unmodified, and its links resolve."""

import contextlib
import itertools
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml
from distributed import LocalCluster
from PIL import Image, ImageDraw

import formlets
from formlets.cli.commands import command
from formlets.engine import deployment as deploy

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```", re.MULTILINE)


def get_code_blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text("utf-8")) if kind == language]


def parametrize_pages(language):
    pages = [page for page in PAGES if get_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def draw_mask(path, ring):
    """Draw a mask with Pillow, since a mask written by formlets would embed its name and labels."""
    xy = (ring - ring.min(axis=0)) * 180 / np.ptp(ring, axis=0).max() * (1, -1) + (10, 190)
    image = Image.new("L", (200, 200))
    ImageDraw.Draw(image).polygon(xy.ravel().tolist(), 255)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def make_inputs(animals):
    """Write the input files that the manual refers to. Each page creates its own stores."""
    sample, cells = formlets.read(formlets.sample()), formlets.read(formlets.sample("cells"))
    for i, name in enumerate(("duck", "swan", "seal", "fish", "whale", "turtle")):
        draw_mask(f"leaves/{('oak', 'elm')[i % 2]}/{name}.png", sample[name].rings[0])
        draw_mask(f"whole/{name}.png", sample[name].rings[0])
    draw_mask("a.png", sample["duck"].rings[0])
    draw_mask("b.png", sample["swan"].rings[0])
    bar = np.abs(np.indices((200, 200))[1] - 100) < 6
    Image.fromarray(bar).save("bar.png")
    Image.fromarray((np.array(Image.open("a.png")) > 0) & ~bar).save("behind.png")
    formlets.convert(list(animals[1].reshape(4, 64, 2)[:, :58]), "fragments.csv", kind="curves")
    shutil.copy(formlets.sample(), "animals.csv")
    np.save("broken.npy", np.where(np.arange(256)[:, None] < 40, np.nan, animals[1:3]))

    rows = ["name,line,treatment,dish"]
    for line in ("dlm8", "dunn"):
        for treatment in ("control", "jasp"):
            group = cells[[cell.labels == {"line": line, "treatment": treatment} for cell in cells]]
            for i, cell in enumerate(group[:6]):
                draw_mask(f"cells/{cell.name}.png", cell.rings[0])
                rows.append(f"{cell.name}.png,{line},{treatment},{line}-{treatment}-{i // 2}")
    Path("labels.csv").write_text("\n".join(rows))

    shutil.copytree("leaves", "photos")
    formlets.convert({"oak/duck.png": [(60, 120), (100, 110)]}, "marked.csv", kind="landmarks")
    wings = animals[1, ::32] + np.random.default_rng(0).normal(0, 5, (12, 8, 2))
    wings[0, 0] = np.nan
    formlets.convert(wings, "wings.tps", kind="landmarks")
    Path("sliders.csv").write_text("before,slide,after\n1,2,3\n2,3,4\n")
    shutil.copytree(ROOT / "cluster", "cluster", ignore=shutil.ignore_patterns("tls"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, animals):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("inputs")):
        make_inputs(animals)
    return directory


@pytest.fixture
def cli_parser(cli):
    """A function that parses command-line arguments with every command callback stubbed."""

    def iter_leaf_commands(group):
        for member in group.commands.values():
            yield from iter_leaf_commands(member) if hasattr(member, "commands") else [member]

    def parse_arguments(arguments):
        with pytest.MonkeyPatch.context() as patch:
            for leaf in iter_leaf_commands(command):
                patch.setattr(leaf, "callback", lambda **_: 0)
            status, _, messages = cli(*arguments)
        assert status == 0, f"formlets {shlex.join(arguments)}\n{messages}"

    return parse_arguments


def start_loopback_cluster(_options, security, _workers=None):
    """Start a local substitute for a SLURM or SSH cluster, with the config file's certificates."""
    loopback_options = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": None}
    pages = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return LocalCluster(1, 1, processes=False, security=security, **loopback_options, **pages)


@pytest.fixture
def shell(cli, cli_parser, inputs, tmp_path, monkeypatch):
    """A function that runs the lines of a shell block in order. An unrecognised line fails the test."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(deploy, "create_slurm_cluster", start_loopback_cluster)
    monkeypatch.setattr(deploy, "SlurmJobs", lambda _: None)
    monkeypatch.setattr(deploy, "create_ssh_cluster", start_loopback_cluster)

    def run_formlets(arguments):
        cli_parser(arguments)
        if any("://" in word for word in arguments):
            # Tests must not contact a host or a bucket, so this command is only parsed.
            return
        # Substitute the CPU for the GPU. test_gpu.py compares the two.
        status, _, messages = cli(*("cpu" if word == "gpu" else word for word in arguments))
        assert status == 0, f"formlets {shlex.join(arguments)}\n{messages}"
        for flag, output in itertools.pairwise(arguments):
            if flag in ("-o", "--output"):
                assert any(Path().glob(output)), f"{output} was not written"

    def run_block(block):
        for line in block.replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case []:
                    pass
                case ["formlets", *arguments] | ["sbatch", "cluster/formlets.sbatch", *arguments]:
                    run_formlets(arguments)
                case ["python", script, *arguments] if script.startswith("cluster/"):
                    subprocess.run([sys.executable, script, *arguments], check=True)
                # Install and deploy commands are not run, but the targets and files they name must exist.
                case ["make", target]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8"), line
                case ["pip", "install", requirement] if extras_match := re.fullmatch(
                    r"\.(?:\[(.+)\])?", requirement
                ):
                    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
                    extras = extras_match[1].split(",") if extras_match[1] else []
                    assert set(extras) <= set(project["optional-dependencies"]), line
                case ["docker" | "kubectl", *_] if paths := re.findall(r"cluster/\S+", line):
                    assert all(Path(path).exists() for path in paths), line
                case _:
                    raise AssertionError(f"Nothing checks this line: {line}")

    return run_block


@parametrize_pages("sh")
def test_manual_shell_examples_run(page, shell):
    shell("".join(get_code_blocks(page, "sh")))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("formlets encode leaves/ -o run.zarr --methods fast", "No such option"),
        ("formlets encode leaves/ -o run.zarr --device card", "Invalid value"),
        ("formlets encode leaves/ -o s3://bucket/run.zarr --worker 2", "No such option"),
        ("sbatch cluster/formlets.sbatch encode leaves/ -o run.zarr --cluster cluster/slurm.yaml", "TLS"),
        ("formlets decode run.zarr -o outlines.csv", "run.zarr"),
        ("pip install '.[cuda]'", "cuda"),
        ("formlet info leaves/", "Nothing checks"),
    ],
)
def test_broken_example_is_detected(line, expected_message, shell):
    with pytest.raises(AssertionError, match=expected_message):
        shell(line)


def test_inline_and_cluster_file_commands_parse(cli_parser):
    prose = "\n".join(FENCE.sub("", page.read_text("utf-8")) for page in PAGES)
    quoted = [line for line in re.findall(r"`formlets\s([^`]+)`", prose) if "--help" not in line]
    configs = "\n".join(path.read_text("utf-8") for path in (ROOT / "cluster").glob("*.yaml"))
    headers = re.findall(r"^# formlets ([^[\n]+)", configs, re.MULTILINE)
    job = yaml.safe_load((ROOT / "cluster/kubernetes/job.yaml").read_text("utf-8"))
    assert quoted and headers
    for line in quoted + headers:
        cli_parser(shlex.split(line))
    cli_parser(job["spec"]["template"]["spec"]["containers"][0]["args"][1:])


@parametrize_pages("python")
def test_manual_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(get_code_blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_code_blocks_use_known_languages():
    for page in PAGES:
        assert {kind for kind, _ in FENCE.findall(page.read_text("utf-8"))} <= {
            "sh",
            "python",
            "yaml",
            "text",
        }, page


def test_manual_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

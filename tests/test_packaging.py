import shutil
import subprocess
import sys

import tiny

RUN_INSTALLED = """
import sys, tea_cli
tea_cli.main(sys.argv[2:])
ours = ("tea_", "data_prep", "run_tea_qa", "modeling_tea")
files = [module.__file__ for name, module in list(sys.modules.items()) if name.startswith(ours)]
assert all(file.startswith(sys.argv[1]) for file in files), files
"""


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths}


def test_a_wheel_of_the_working_tree_runs_the_demo_outside_the_checkout(tiny_checkpoint, tmp_path):
    # A build in the checkout would reuse the stale files of an earlier one.
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "data", "runs", "tests")
    source = shutil.copytree(tiny.ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    site = tmp_path / "site"
    pip_install = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-compile"]
    subprocess.run([*pip_install, "--target", site, source], check=True)
    assert (site / "bin/tea-qa").exists()
    assert list_files(site / "tea_qa/configs") == list_files(source / "configs")
    assert list_files(site / "tea_qa") >= list_files(source / "tea_qa")
    assert list_files(site / "data_prep") == list_files(source / "data_prep")

    flags = ["--config", "demo", "--model_name_or_path", tiny_checkpoint, "--max_steps", "2"]
    command = [sys.executable, "-c", RUN_INSTALLED, site, "train", *flags, "--output_dir", tmp_path / "run"]
    subprocess.run(command, cwd=site, check=True)
    assert tiny.read_json(tmp_path / "run/results.json")["languages"]["zh"]["questions"] == 60

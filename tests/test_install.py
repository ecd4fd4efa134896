"""The package as users get it: installed outside the checkout, running the README's example."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readme(source, tmp_path):
    pip, checkout, site = (sys.executable, "-m", "pip"), tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "autoremat", checkout / "autoremat")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    offline = "--no-deps", "--no-build-isolation"
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, checkout)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in ("init", "add .", "commit --message test --no-gpg-sign"):
            run(*git, *command.split())
        package = f"git+{checkout.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    shutil.rmtree(checkout)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = f"{example}\nprint(autoremat.__file__, autoremat.get_stats(model).ops_recomputed > 0)"
    printed = run(sys.executable, "-c", script, cwd=site, env=os.environ | {"PYTHONPATH": "."})
    assert printed.splitlines()[-1] == f"{site / 'autoremat' / '__init__.py'} True"
    assert list(site.rglob("autoremat.h"))

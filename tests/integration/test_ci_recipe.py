"""The manual's workflow, with its commands run as a push and then as a slow pull request."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml
from git_repository import GitRepository

from lt_modprof import load

PAGE = Path(__file__).parents[2] / "docs/history.md"
SCRIPT = """
import subprocess, time, torch

class Block(torch.nn.Linear):
    def forward(self, x):
        time.sleep({seconds})
        return super().forward(x)

model = torch.nn.ModuleDict({{"block": Block(4, 4)}})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(17):
    model["block"](torch.ones(4)).sum().backward()
    optimizer.step()
    if step == 12:  # the user goes on working
        subprocess.run("git -c user.name=a -c user.email=a@a.invalid commit -qm x --allow-empty".split())
"""


def run_workflow(repository, event, summary):
    """Returns the exit status of each step that ran. Only GitHub can run the others."""
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    environment = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_STEP_SUMMARY": str(summary),
        "GITHUB_RUN_ID": "7",
        "GITHUB_RUN_ATTEMPT": "1",
    }
    statuses = []
    for step in workflow["jobs"]["profile"]["steps"]:
        if "lt-modprof" in step.get("run", "") and f"'{event}'" in step.get("if", f"'{event}'"):
            command = ["bash", "-e", "-c", step["run"]]
            statuses.append(subprocess.run(command, cwd=repository.folder, env=environment).returncode)
    return statuses


def test_a_push_is_kept_and_a_slow_pull_request_fails(tmp_path):
    repository, summary = GitRepository(tmp_path / "code"), tmp_path / "summary.md"
    repository.git("remote", "add", "origin", "https://example.invalid/secret-project.git")
    good = repository.commit({"train.py": SCRIPT.format(seconds=0)})
    assert run_workflow(repository, "push", summary) == [0, 0]
    assert summary.read_text().startswith("### History: inconclusive") and good[:7] in summary.read_text()

    summary.unlink()
    slow = repository.commit({"train.py": SCRIPT.format(seconds=0.1)})
    assert run_workflow(repository, "pull_request", summary) == [0, 1]
    verdict = summary.read_text().partition("<details>")[0]
    assert verdict.startswith("### Comparison: slower") and "block forward is up" in verdict.replace("`", "")
    assert f"The commit differs: {good[:7]} before, {slow[:7]} after." in verdict

    saved = load(repository.folder / "new")
    assert (saved.origin.commit, saved.origin.dirty) == (slow, False) and repository.head() != slow
    assert not re.search(r"secret-project|Some Author|train\.py", str(saved.to_dict()))

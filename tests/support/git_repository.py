"""A git repository that a test makes, whatever the user's own settings are."""

import os
import subprocess

_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_AUTHOR = ("-c", "user.name=Some Author", "-c", "user.email=author@example.invalid")


class GitRepository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", *_AUTHOR, "-C", str(self.folder), *arguments]
        return subprocess.check_output(command, env=os.environ | _SETTINGS, text=True).strip()

    def commit(self, files):
        for name, text in files.items():
            (self.folder / name).write_text(text)
        self.git("add", *files)
        self.git("commit", "--quiet", "--allow-empty", "--message", "A change")
        return self.head()

    def head(self):
        return self.git("rev-parse", "HEAD")

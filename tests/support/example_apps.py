"""A copy of an example that uses the generated template, in which tests run the commands of its README."""

import re
import shutil

from local.install import PROJECT_ROOT, install_npm_project, run_subprocess

_LOCAL_OUTPUTS = ("consumer.json", "consumer.runtime.zip", "node_modules", "package-lock.json", "cdk.out")


class ExampleApp:
    """`environment` is the complete environment of the commands. If it is None, they inherit this process's."""

    def __init__(self, name, parent_directory, environment=None):
        self.directory = shutil.copytree(
            PROJECT_ROOT / "examples" / name, parent_directory / name, ignore=shutil.ignore_patterns(*_LOCAL_OUTPUTS)
        )
        self._environment = environment

    def list_commands(self, block_name):
        """Return the commands in the README's code block with `name=block_name`."""
        readme = (self.directory / "README.md").read_text()
        [text] = re.findall(rf"^```sh name={block_name}\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
        return re.split(r"(?<!\\)\n", text.strip())

    def run_command(self, command):
        """Run `command` in a shell and return its output. `npm install` reuses the installation in .build/."""
        if command == "npm install":
            return self._link_npm_packages()
        return run_subprocess("sh", "-c", command, cwd=self.directory, env=self._environment)

    def run_block(self, block_name):
        for command in self.list_commands(block_name):
            self.run_command(command)

    def generate_template(self):
        """Run only the README's `template` command, and return the path of its output."""
        [command] = (line for line in self.list_commands("deploy") if line.startswith("resilient-stream template"))
        self.run_command(command)
        return self.directory / "consumer.json"

    def _link_npm_packages(self):
        installation = install_npm_project(self.directory / "package.json")
        for name in "node_modules", "package-lock.json":
            (self.directory / name).unlink(missing_ok=True)
            (self.directory / name).symlink_to(installation / name)

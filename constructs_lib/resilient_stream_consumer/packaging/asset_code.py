"""Lambda code from a directory, with the file modes that Lambda needs."""

import stat
from pathlib import Path

from aws_cdk import AssetStaging
from aws_cdk import aws_lambda as lambda_
from constructs import Construct


class ReadableAssetCode(lambda_.AssetCode):
    """Lambda reads code as another user, so the staged copy must not keep the modes that the umask gave it."""

    staged_directory: Path
    """The copy in the cloud assembly. It is set when a function or a layer binds this code."""

    def bind(self, scope: Construct) -> lambda_.CodeConfig:
        config = super().bind(scope)
        for construct in scope.node.find_all():
            if isinstance(construct, AssetStaging):
                self.staged_directory = Path(construct.absolute_staged_path)
                _normalize_modes(self.staged_directory)
        return config


def _normalize_modes(directory: Path) -> None:
    """Set mode 755 on directories and executables, and 644 on other files."""
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)

"""Wheels, and a package index that serves them on loopback."""

import base64
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from aws_cdk import aws_lambda as lambda_

from resilient_stream_consumer import requirements_layer
from tests.support import apps

# No interpreter has this version, so no time is spent on bytecode.
UNCOMPILED_RUNTIME = lambda_.Runtime("python3.99", lambda_.RuntimeFamily.PYTHON)


def build_wheel(directory, source="", *, name="pricing", version="1.0", tag="py3-none-any", executable=None):
    """The wheel's module has `source`. Its RECORD is empty, so that it does not identify the content."""
    directory.mkdir(parents=True, exist_ok=True)
    path, metadata = directory / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", source)
        wheel.writestr(f"{metadata}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{metadata}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        wheel.writestr(f"{metadata}/RECORD", "")
        if executable:
            entry = zipfile.ZipInfo(f"{name}/{executable}")
            entry.external_attr = 0o100700 << 16
            wheel.writestr(entry, "#!/bin/sh\n")
    return path


def synthesize_layer(requirements_path, runtime=UNCOMPILED_RUNTIME):
    """Return the layer's directory in a new cloud assembly. Its name has the asset hash."""
    stack = apps.create_stack()
    requirements_layer(stack, "Layer", requirements=requirements_path, runtime=runtime)
    [pins] = Path(stack.node.root.outdir).glob("asset.*/requirements.installed.txt")
    return pins.parent


def read_module(layer, name="pricing"):
    return (layer / "python" / name / "__init__.py").read_text()


class _Handler(SimpleHTTPRequestHandler):
    """A directory listing is a valid index page. `/secured-*` needs the password `s3cret`."""

    def send_head(self):
        expected = "Basic " + base64.b64encode(b"deployer:s3cret").decode()
        if self.path.startswith("/secured-") and self.headers["Authorization"] != expected:
            self.send_error(401)
            return None
        del self.headers["If-Modified-Since"]  # Its resolution of one second would hide a quick rebuild.
        return super().send_head()

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=600")
        super().end_headers()

    def log_message(self, *_arguments):
        pass


class IndexServer:
    def __init__(self, directory, url):
        self.directory, self.url = directory, url

    def publish(self, index, source, *, name="pricing", **options):
        """Add a wheel to the index with this name, and return the index's URL."""
        build_wheel(self.directory / index / name, source, name=name, **options)
        return f"{self.url}/{index}"


@contextmanager
def serve_indexes(directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield IndexServer(directory, f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()

"""The `curl` lines of the outputs and the manual, run by real shells against a server that checks the signature."""

import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aws_cdk import App, Stack
from aws_cdk.assertions import Template
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from cdk.outputs import add_outputs
from tests.support.manual import read_example

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "AKID", "AWS_SECRET_ACCESS_KEY": "se/cr+et"}
SHELLS = [shell for shell in ("sh", "bash", "zsh") if shutil.which(shell)]


class SignatureChecker(BaseHTTPRequestHandler):
    """Recomputes the signature with botocore, and responds 200 if it matches. The body is the session token."""

    def do_GET(self):
        signed, signature = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", self.headers["authorization"]).groups()
        headers = {name: self.headers[name] for name in signed.split(";") if name in self.headers}
        request = AWSRequest("GET", f"http://{self.headers['host']}{self.path}", headers=headers)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = SigV4Auth(Credentials(*CREDENTIALS.values()), "lambda", "eu-west-1")
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        self.send_response(200 if signature == expected else 403)
        self.end_headers()
        self.wfile.write(headers.get("x-amz-security-token", "none").encode())


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), SignatureChecker) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def commands(url):
    stack = Stack(App(), env={"region": "eu-west-1"})
    add_outputs(stack, table_name="table", topic_arn="topic", url=url)
    outputs = [output["Value"] for output in Template.from_stack(stack).to_json()["Outputs"].values()]
    return [line for line in [*outputs, read_example("curl-search")] if line.startswith("curl")]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("token", [None, "to/k+en=="])
@pytest.mark.parametrize("shell", SHELLS)
def test_each_curl_command_sends_a_valid_signature(url, commands, shell, token):
    environment = {"PATH": os.environ["PATH"], "ENDPOINT_URL": url, "AWS_REGION": "eu-west-1", **CREDENTIALS}
    if token:
        environment["AWS_SESSION_TOKEN"] = token

    assert len(commands) == 3
    for command in commands:
        line = f"{command.strip()} --fail"
        result = subprocess.run([shell, "-c", line], env=environment, capture_output=True, text=True)
        assert result.stdout == (token or "none"), result.stderr

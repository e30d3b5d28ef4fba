"""Mappings, queues and roles that are created with boto3 alone, and a proxy that intercepts API calls."""

import http.client
import io
import json
import re
import threading
import uuid
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from local.environment import ACCOUNT
from tests.support.manual import read_example

AUDIT_POLICY, RESCUE_POLICY = json.loads(read_example("audit-policy")), json.loads(read_example("rescue-policy"))
ALLOW_ALL_POLICY = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}

HANDLER = """
def handler(event, context):
    if any("bad" in record["dynamodb"].get("NewImage", {}) for record in event["Records"]):
        raise ValueError("bad item")
"""


def remove_action(policy, action):
    statements = [
        statement | {"Action": [name for name in statement["Action"] if name != action]}
        for statement in policy["Statement"]
    ]
    return policy | {"Statement": statements}


class PlainAccount:
    def __init__(self, emulator):
        self.get_client = emulator.get_client
        self._function_role = self.create_role(ALLOW_ALL_POLICY)

    def create_role(self, policy):
        principals = {"AWS": f"arn:aws:iam::{ACCOUNT}:root", "Service": "lambda.amazonaws.com"}
        trust_policy = ALLOW_ALL_POLICY | {
            "Statement": [{"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": principals}]
        }
        name, iam = uuid.uuid4().hex, self.get_client("iam")
        role = iam.create_role(RoleName=name, AssumeRolePolicyDocument=json.dumps(trust_policy))["Role"]
        iam.put_role_policy(RoleName=name, PolicyName="only", PolicyDocument=json.dumps(policy))
        return role["Arn"]

    def create_table(self, name):
        """Return the ARN of the table's stream."""
        return self.get_client("dynamodb").create_table(
            TableName=name,
            KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
            BillingMode="PAY_PER_REQUEST",
            StreamSpecification={"StreamEnabled": True, "StreamViewType": "NEW_AND_OLD_IMAGES"},
        )["TableDescription"]["LatestStreamArn"]

    def create_queue(self, name):
        """Return the queue's URL and ARN."""
        url = self.get_client("sqs").create_queue(QueueName=name)["QueueUrl"]
        return url, f"arn:aws:sqs:us-east-1:{ACCOUNT}:{name}"

    def create_function(self, name, handler_source=HANDLER):
        code = io.BytesIO()
        with zipfile.ZipFile(code, "w") as archive:
            archive.writestr("index.py", handler_source)
        self.get_client("lambda").create_function(
            FunctionName=name,
            Runtime="python3.14",
            Handler="index.handler",
            Role=self._function_role,
            Code={"ZipFile": code.getvalue()},
        )

    def create_mapping(self, function, source, destination=None, **settings):
        """Create a function named `function` and a mapping for it, and return the mapping's UUID."""
        self.create_function(function)
        if destination:
            settings["DestinationConfig"] = {"OnFailure": {"Destination": destination}}
        if ":sqs:" not in source:
            settings["StartingPosition"] = "TRIM_HORIZON"
        create = self.get_client("lambda").create_event_source_mapping
        return create(FunctionName=function, EventSourceArn=source, **settings)["UUID"]


class Proxy(ThreadingHTTPServer):
    """Counts the requests to the emulator. `fault_hook` receives each operation name, and may return an error code.

    `responses` has, by operation name, a JSON response that replaces the emulator's.
    """

    def __init__(self, emulator):
        super().__init__((emulator.host, 0), _Forwarder)
        self.emulator = emulator
        self.url = f"http://{emulator.host}:{self.server_port}"
        self.requests = Counter()
        self.fault_hook = lambda name: None
        self.responses = {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Some tests kill the client."""


class _Forwarder(BaseHTTPRequestHandler):
    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = self._parse_operation_name(body)
        self.server.requests[name] += 1
        if code := self.server.fault_hook(name):
            status, headers, content = 429, [("x-amzn-ErrorType", code)], json.dumps({"__type": code}).encode()
        elif name in self.server.responses:
            status, headers, content = 200, [], json.dumps(self.server.responses[name]).encode()
        else:
            upstream = http.client.HTTPConnection(self.server.emulator.host, self.server.emulator.port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, headers, content = response.status, response.getheaders(), response.read()
            upstream.close()
        self.send_response_only(status)
        for header, value in headers:
            if header.lower() not in ("transfer-encoding", "connection"):
                self.send_header(header, value)
        self.end_headers()
        self.wfile.write(content)

    def _parse_operation_name(self, body):
        """AWS protocols put the operation name in a header, in the form `body`, or in the path."""
        if target := self.headers.get("X-Amz-Target"):
            return target.rpartition(".")[2]
        if match := re.search(rb"(?:^|&)Action=(\w+)", body):
            return match[1].decode()
        return self.path.partition("?")[0].rstrip("/").rpartition("/")[2]

    do_GET = do_POST = do_PUT = do_DELETE = forward_request  # noqa: N815

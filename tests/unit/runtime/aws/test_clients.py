"""The options of the boto3 clients, on real sockets."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

from resilient_stream_runtime.aws.clients import enable_keep_alive


def test_keep_alive_probes_start_before_a_nat_gateway_drops_the_connection():
    class RequestHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.send_response(200)
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"null")

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        # The client's configuration has no keep-alive option, because an older botocore does not support one.
        lambda_client = enable_keep_alive(boto3.client("lambda", endpoint_url=f"http://127.0.0.1:{server.server_port}"))
        with lambda_client.invoke(FunctionName="function")["Payload"] as payload:
            connection = getattr(payload, "_raw_stream", payload).connection.sock
            assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 350

"""Context managers that run a server on a loopback port and yield its number, for tests with real network clients."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

HOST = "127.0.0.1"


def build_url(port):
    return f"http://{HOST}:{port}/"


@contextmanager
def run_server(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def run_http_server():
    """Respond to every GET request with status 200."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    return run_server(HTTPServer((HOST, 0), RequestHandler))

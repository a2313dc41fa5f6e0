"""What the tests' Hub and bucket share: a server on loopback that can stall, refuse or answer with a web page."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEB_PAGE = b"<html><body>Sign in to this network.</body></html>"


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.served = []  # (file, first byte, bytes).
        self.status = None  # With which to answer everything, with `page` as the body.
        self.page = WEB_PAGE
        self.stall_after = None  # Bytes of a download after which it hangs, until `resume` is set.
        self.stalled, self.resume = threading.Event(), threading.Event()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def wanted_range(self, size):
        """The first byte of the Range header and the one after its last, or the whole if there is none."""
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        return int(wanted[1]), min(int(wanted[2]) + 1, size) if wanted[2] else size

    def send_file(self, name, data, headers=None):
        (first, end), is_part, headers = self.wanted_range(len(data)), "Range" in self.headers, dict(headers or {})
        if is_part:
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(data)}"
        if self.command == "GET":
            self.server.served.append((name, first, end - first))
        self.answer(206 if is_part else 200, data[first:end], headers, offset=first)

    def answer(self, status, body=b"", headers=None, offset=0):
        """`offset` is where the body begins in its file."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            stall = self.server.stall_after
            sent = len(body) if stall is None else max(stall - offset, 0)
            self.wfile.write(body[:sent])
            if len(body) > sent:
                self.server.stalled.set()
                self.server.resume.wait()
                self.wfile.write(body[sent:])

"""An OpenAI-compatible server on loopback whose responses the test supplies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def make_completion(text, reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


def make_event_stream(*pieces, reason="stop"):
    """The body of a streamed response."""
    deltas = [{"delta": {"content": piece}} for piece in pieces] + [{"delta": {}, "finish_reason": reason}]
    return "".join(f"data: {json.dumps({'choices': [delta]}, ensure_ascii=False)}\r\n\r\n" for delta in deltas)


@contextmanager
def run_fake_server(handle_request, models=("tiny",)):
    """Yield the URL and the request log.

    `handle_request(body)` returns a reply, `(status, reply, headers)`, or None to close the connection.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_reply({"data": [{"id": name} for name in models]} if models else (404, "", {}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
            if (reply := handle_request(body)) is not None:
                self.send_reply(reply)

        def send_reply(self, reply):
            status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):  # the client disconnected first
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()

"""A site's forward proxy, as RFC 9110 describes one. It knows only the hosts that it is given."""

import select
import socket
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, hosts, login):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hosts, self.login = hosts, login
        self.url = f"http://{login}@127.0.0.1:{self.server_port}"
        self.env = {"HTTP_PROXY": self.url, "HTTPS_PROXY": self.url}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    rbufsize = 0

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.headers["Proxy-Authorization"] != f"Basic {b64encode(self.server.login.encode()).decode()}":
            return self.send_error(407)
        url = urlsplit(f"//{self.path}" if self.command == "CONNECT" else self.path)
        with socket.create_connection(("127.0.0.1", urlsplit(self.server.hosts[url.hostname]).port)) as remote:
            if self.command == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                del self.headers["Proxy-Authorization"]
                head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
                remote.sendall(f"GET {url._replace(scheme='', netloc='').geturl()} HTTP/1.0\r\n{head}\r\n".encode())
            other = {remote: self.connection, self.connection: remote}
            with suppress(OSError):
                while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)
        return None

    do_CONNECT = do_GET

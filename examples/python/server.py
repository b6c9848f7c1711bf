"""An ordinary HTTPS server, with a thread for each connection: nothing in it knows about Spin."""

import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        page = b"Hello from the CDN.\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("tls.crt", "/run/customer/tls.key")  # The key exists only on the customer's host.
server = ThreadingHTTPServer(("127.0.0.1", 443), Greeter)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()

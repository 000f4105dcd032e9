"""A client that sends PostgreSQL's messages as it is given them."""

import os
import socket
import ssl
import struct

SYNC = b"S\0\0\0\4"
FLUSH = b"H\0\0\0\4"
STARTUP = b"user\0anyone\0database\0app\0"


def message(tag, body):
    return tag + struct.pack("!I", len(body) + 4) + body


def query(text):
    return message(b"Q", text + b"\0")


def parse(name, text):
    return message(b"P", name + b"\0" + text + b"\0\0\0")


def run(name):
    return message(b"B", b"\0" + name + b"\0" + bytes(6)) + message(b"E", bytes(5))


class Client:
    def __init__(self, tls=False):
        self.socket = socket.create_connection(("db.test", 5432), timeout=50)
        if tls:
            context = ssl.create_default_context()
            context.set_alpn_protocols(["postgresql"])
            self.socket = context.wrap_socket(self.socket, server_hostname="db.test")
        self.file = self.socket.makefile("rb")

    def log_in(self, minor=0, more=b""):
        start = message(b"", struct.pack("!HH", 3, minor) + STARTUP + more + b"\0")
        self.greeting = self.ask(start + message(b"p", os.environ["PGPASSWORD"].encode() + b"\0"))
        assert self.greeting.endswith("K Z"), self.greeting
        return self

    def ask(self, messages, ends=1, end="Z"):
        """The tags of the answer, with each error's code in its place."""
        self.socket.sendall(messages)
        words = []
        while words.count(end) < ends and (header := self.file.read(5)):
            body = self.file.read(struct.unpack("!I", header[1:])[0] - 4)
            words.append(body.split(b"\0C")[1][:5].decode() if header[:1] == b"E" else chr(header[0]))
        return " ".join(words)

"""`inetd.py PORT COMMAND...` runs the command for each loopback connection, with it as stdin and stdout."""

import socket
import subprocess
import sys

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
        print(f"Server listening on 127.0.0.1 port {sys.argv[1]}.", flush=True)
        while True:
            with server.accept()[0] as connection:
                subprocess.Popen(sys.argv[2:], stdin=connection, stdout=connection)

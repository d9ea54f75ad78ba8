"""`client.py SOCKET [ARGUMENT...]`: has a fork server run its program in this process's stead.

It imports only built-in modules, as `socket` alone would double its cost.
"""

import _socket
import marshal
import posix
import sys

channel = _socket.socket(_socket.AF_UNIX)
channel.connect(sys.argv[1])
streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2))
channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
channel.sendall(marshal.dumps((sys.argv[2:], posix.environ, posix.getcwd(), posix.umask(0))))
posix._exit(channel.recv(1)[0])

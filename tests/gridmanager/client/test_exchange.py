import io
import socket

import pytest

from gridmanager.client.exchange import Response, send_request

REPLIES = [
    b"HTTP/1.1 200 OK\r\ncontent-LENGTH:  5 \r\n\r\nhello",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
]


@pytest.mark.parametrize("reply", REPLIES)
def test_a_reply_is_read_to_its_end_and_no_further(reply):
    response = Response(stream := io.BytesIO(reply + b"next"))
    assert (response.status, b"".join(response.body), stream.read()) == (200, b"hello", b"next")
    assert response.keeps_open


@pytest.mark.parametrize("reply", REPLIES)
def test_a_reply_that_is_cut_anywhere_is_an_error(reply):
    for end in range(len(reply)):
        with pytest.raises(ConnectionError):
            list(Response(io.BytesIO(reply[:end])).body)


@pytest.mark.parametrize("reply", [b"SSH-2.0-x\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n"])
def test_another_servers_reply_is_an_error(reply):
    with pytest.raises(ConnectionError):
        Response(io.BytesIO(reply))


@pytest.mark.parametrize(("target", "token"), [("/a b", "t"), ("/a\r\nX: y", "t"), ("/a", "t\r\nX: y")])
def test_text_cannot_add_a_header(target, token):
    with socket.socket(socket.AF_UNIX) as channel, pytest.raises(ValueError, match="out of place"):
        send_request(channel, "GET", target, {"Authorization": token}, None)

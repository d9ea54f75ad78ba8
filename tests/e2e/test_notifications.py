"""Notifications from a real manager to a real mail server, web server and program."""

import json

import pytest

from gridmanager.client import ApiError
from tests.credentials.peers import running
from tests.e2e.ssh_user import ASKS_FOR_CODE, adding
from tests.researcher import until
from tests.testbeds.grid_security import ORGANISATION, Authority
from tests.testbeds.inboxes import PASSWORD, USER, Inboxes
from tests.testbeds.service import Service

NAME = "é =?utf-8?q?x?= <!here> $(id)\r\nBcc: eve@example.org"
TRUE = {"Cmd": "/bin/true", "TransferExecutable": False}


def test_all_three_channels_hear_of_all_four_things_across_a_crash(grid, make_sshd):
    def heard():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        mails = [mail.get_content() for mail in inboxes.to(USER)]
        return [mails, [post["text"] for post in inboxes.posts], [json.loads(one)["text"] for one in lines]]

    def await_all(words):
        until(lambda: all(words in "".join(texts) for texts in heard()), what=words)

    def troubles():
        return {
            row["recipient"]: row["trouble"] for row in grid.client.connection.call("GET", "notifications")
        }

    with running(Authority) as authority, Service(grid, authority, "") as service:
        authority.host.save(grid.root / "host.pem")
        grid.stop()
        (trust := grid.root / "ca.pem").write_bytes(next(authority.certificates.glob("*.0")).read_bytes())
        grid.env |= {"SSL_CERT_FILE": str(trust), "no_proxy": "*"}
        log, password = grid.root / "told", grid.write("password", f"{PASSWORD}\r\n")
        with Inboxes(grid.root / "host.pem") as inboxes:
            service.configure(f"""
                sites = ["local"]
                users.bob.permissions = ["notify"]
                [notify]
                mail = "{USER}"
                webhook = "{inboxes.url}"
                command = ["sh", "-c", "cat >>{log}"]
                gather = 0
                users.alice = "alice@example.org"
                [notify.smtp]
                host = "localhost"
                port = {inboxes.smtp_port}
                user = "{USER}"
                password_file = "{password}"
            """)
            assert grid("notify", "test").stdout.count(": sent") == 3

            inboxes.closed = True
            first = grid.client.submit_ads([TRUE | {"Iwd": str(grid.folder), "JobBatchName": NAME}, {}, {}])
            until(lambda: "451" in troubles()[USER] and "503" in troubles()["(webhook)"])
            notes = " ".join(grid.client.batches()["notes"])
            assert "cannot notify" in notes and "secret-path" not in notes + grid.log()
            grid.kill_manager()
            inboxes.closed = False
            grid.client.status()
            await_all("has finished: 3 done")
            mail, post = inboxes.to(USER)[1], inboxes.posts[1]
            assert mail[
                "Subject"
            ] == f"[grid] Batch {first['cluster']} ({ascii(NAME)[1:-1]}) has finished: 3 done".replace(
                "\\xe9", "é"
            )
            assert "Bcc" not in mail and "<" not in post["text"] and post["notices"][0]["name"] == NAME

            asking = "notification = Error\nnotify_user = team@example.org nobody@example.org"
            grid.submit("true", f"transfer_output_files = missing\n{asking}")
            await_all("has held jobs")
            assert "missing" in until(lambda: inboxes.to("team@example.org"))[0].get_content()
            until(lambda: "550" in troubles().get("nobody@example.org", ""))

            wish = TRUE | {"JobNotification": 2}
            with pytest.raises(ApiError, match="permission 'notify'"):
                service.client("alice").submit_ads([wish | {"NotifyUser": "eve@example.org"}])
            service.client("alice").submit_ads([wish | {"JobBatchName": "hers"}])
            service.client("bob").submit_ads([wish | {"NotifyUser": "bob@example.org"}])
            assert "no address" in service.client("carol").submit_ads([wish])["warnings"][0]
            until(lambda: inboxes.to("alice@example.org") and inboxes.to("bob@example.org"))

            authority.issue(f"{ORGANISATION}/CN=me").proxy(3600).save(grid.folder / "proxy")
            grid(*adding(make_sshd(ASKS_FOR_CODE), "asyncssh"))
            grid.submit("true", "x509userproxy = proxy", "--site", "north")
            await_all("grid site login north")
            await_all("is not renewed automatically")
            for texts in heard():
                assert "".join(texts).count("north needs a login") == 1 and "hers" not in "".join(texts)

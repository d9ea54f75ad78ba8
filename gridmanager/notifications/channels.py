"""Sends one message to one recipient."""

from __future__ import annotations

import asyncio
import contextlib
import email.header
import email.utils
import html
import json
import os
import signal
import smtplib
import socket
import ssl
import tempfile
from collections.abc import Mapping, Sequence
from email.mime.text import MIMEText
from pathlib import Path

import aiohttp

from glidein.threads import in_own_thread
from gridmanager.config.notify import NotifyConfig, Smtp
from gridmanager.intake.callers import Caller
from gridmanager.notifications.message import Message
from gridmanager.notifications.outbox import COMMAND, WEBHOOK

TIMEOUT_SECONDS = 60


class Undelivered(Exception):
    """A message could not be sent. The reason holds no secret, so it can be logged."""

    def __init__(self, why: str, final: bool = False) -> None:
        super().__init__(why)
        self.final = final
        """True if trying again cannot help."""


async def deliver(config: NotifyConfig, recipient: str, message: Message) -> None:
    if recipient == WEBHOOK and config.webhook:
        await _post(config.webhook, message)
    elif recipient == COMMAND and config.command:
        told = {"GRID_SUBJECT": message.subject, "GRID_TEXT": message.text[:30_000]}
        await _run(config.command, json.dumps(message._asdict()).encode() + b"\n", told)
    elif recipient in (WEBHOOK, COMMAND) or not config.can_mail:
        raise Undelivered("[notify] in config.toml gives no way to send it", final=True)
    elif smtp := config.smtp:
        sender = _sender(config)
        to = recipient if "@" in recipient else f"{recipient}@{sender.partition('@')[2]}"
        await in_own_thread(lambda: _send(smtp, sender, to, _mail(sender, to, message, "\r\n")))
    else:
        mail = _mail(_sender(config), recipient, message, "\n")
        await _run([*config.sendmail, "-i", "--", recipient], mail)


def _sender(config: NotifyConfig) -> str:
    own = (config.smtp and config.smtp.user, *config.mail)
    usual = f"{Caller.operator().user}@{socket.gethostname()}"
    return config.sender or next((address for address in own if address and "@" in address), usual)


def _mail(sender: str, to: str, message: Message, line_end: str) -> bytes:
    mail = MIMEText(message.text + "\n", "plain", "us-ascii" if message.text.isascii() else "utf-8")
    # Text that looks like an encoded word is encoded itself, or a reader would decode it.
    plain = message.subject.isascii() and "=?" not in message.subject
    subject = email.header.Header(message.subject, "us-ascii" if plain else "utf-8", header_name="Subject")
    mail["Subject"] = subject  # type: ignore[assignment]
    mail["From"], mail["To"] = f"gridmanager <{sender}>", to
    mail["Date"] = email.utils.formatdate(localtime=True)
    mail["Message-ID"] = email.utils.make_msgid(domain=sender.partition("@")[2])
    mail["Auto-Submitted"] = "auto-generated"
    return mail.as_bytes(policy=mail.policy.clone(linesep=line_end))


def _send(smtp: Smtp, sender: str, to: str, mail: bytes) -> None:
    place, context = (smtp.host, smtp.port, socket.gethostname()), ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # so that a private CA serves on every Python
    try:
        password = Path(smtp.password_file).read_text("utf-8-sig").strip("\r\n") if smtp.password_file else ""
        server = (
            smtplib.SMTP_SSL(*place, timeout=TIMEOUT_SECONDS, context=context)
            if smtp.security == "tls"
            else smtplib.SMTP(*place, timeout=TIMEOUT_SECONDS)
        )
        with contextlib.closing(server):
            if smtp.security == "starttls":
                server.starttls(context=context)
            if smtp.user:
                server.login(smtp.user, password)
            server.sendmail(sender, [to], mail)
            with contextlib.suppress(OSError):  # it has been taken
                server.quit()
    except smtplib.SMTPRecipientsRefused as error:
        code, said = error.recipients[to]
        raise Undelivered(f"{smtp.host} answered {code} {_words(said)}", final=code >= 500) from None
    except smtplib.SMTPResponseException as error:
        raise Undelivered(f"{smtp.host} answered {error.smtp_code} {_words(error.smtp_error)}") from None
    except OSError as error:
        raise Undelivered(f"{error.filename or smtp.host}: {error.strerror or error}") from None
    except UnicodeError:
        raise Undelivered("the host, user and password for SMTP must be valid, and in ASCII") from None


async def _post(url: str, message: Message) -> None:
    """Chat services show `text`, and would take `<...>` in it for a link or a mention."""
    body = message._asdict() | {"text": html.escape(message.text, quote=False)}
    try:
        async with (
            aiohttp.ClientSession(trust_env=True, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session,
            session.post(url, json=body, allow_redirects=False) as reply,
        ):
            if reply.status >= 300:
                raise Undelivered(f"it answered {reply.status} {reply.reason}")
    except aiohttp.ClientConnectorError as error:
        raise Undelivered(str(error)) from None
    except (aiohttp.ClientError, OSError, ValueError) as error:  # whose text may have the whole URL
        raise Undelivered(f"it gave no proper answer ({type(error).__name__})") from None


async def _run(command: Sequence[str], data: bytes, variables: Mapping[str, str] | None = None) -> None:
    """Run a command. Its streams are files, because unread input or a lingering child would block pipes."""
    try:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
            given.write(data)
            given.seek(0)
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=given,
                stdout=said,
                stderr=said,
                env={**os.environ, **(variables or {})},
                start_new_session=True,
            )
            try:
                code = await asyncio.wait_for(process.wait(), TIMEOUT_SECONDS)
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.wait()
            if code:
                said.seek(max(said.seek(0, os.SEEK_END) - 300, 0))
                raise Undelivered(f"{command[0]} ended with {code}: {_words(said.read())}".removesuffix(": "))
    except TimeoutError:
        raise Undelivered(f"{command[0]} did not end within {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise Undelivered(f"cannot run {command[0]}: {error.strerror}") from None


def _words(said: bytes | str) -> str:
    return " ".join((said if isinstance(said, str) else said.decode(errors="replace")).split())[:300]

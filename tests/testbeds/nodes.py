"""Compute nodes that are apart: each has its own network, name and process table, and no SSH server."""

import socket

import psutil

from .machine import make_folder, wait_until, write_file


def address(number):
    """That of a node, counted from 1, or for 0 that of the login node. No route leads out."""
    return f"198.51.100.{number + 1}"


def make_nodes(batch, names):
    """Join them to a bridge in the batch system's namespace. Returns the command prefix that enters each."""
    everyone = [socket.gethostname().split(".")[0], *names]
    lines = ["127.0.0.1 localhost", *(f"{address(n)} {name}" for n, name in enumerate(everyone)), ""]
    hosts = write_file(batch.folder / "hosts", "\n".join(lines))
    bridge = f"ip link add hub type bridge; ip address add {address(0)}/24 dev hub; ip link set hub up"
    batch.run("sh", "-ec", bridge)
    script = f"mount --bind {hosts} /etc/hosts; echo made; exec sleep infinity"
    login = _hold(batch, "login", [*batch.enter, "unshare", "--mount", "sh", "-ec", script])
    batch.enter = ("nsenter", f"--target={login.pid}", "--net", "--mount", f"--wdns={batch.folder}")
    entries = {}
    for number, name in enumerate(names, 1):
        # /var/tmp stands for the node's own disk. As process 1, the shell collects the orphans.
        own = make_folder(batch.folder / f"{name}-disk", batch.account)
        script = f"hostname {name}; mount --bind {hosts} /etc/hosts; mount --bind {own} /var/tmp; echo made"
        apart = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        holder = _hold(batch, name, [*apart, "sh", "-ec", f"{script}; sleep infinity & wait"])
        (first,) = psutil.Process(holder.pid).children()
        entries[name] = ["nsenter", f"--target={first.pid}", "--net", "--uts", "--ipc", "--pid", "--mount"]
        entries[name].append(f"--wdns={batch.folder}")
        link = f"ip link add {name} type veth peer eth0 netns {first.pid}; ip link set {name} master hub up"
        batch.run("sh", "-ec", link)
        inside = f"ip link set lo up; ip address add {address(number)}/24 dev eth0; ip link set eth0 up"
        batch.run(*entries[name], "sh", "-ec", inside)
    return entries


def _hold(batch, name, command):
    holder, log = batch.spawn(f"{name}-holder", command), batch.folder / f"{name}-holder.log"
    wait_until(lambda: "made" in log.read_text(), f"the namespaces of {name}")
    return holder

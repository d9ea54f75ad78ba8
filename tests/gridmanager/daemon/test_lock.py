import socket

from gridmanager.daemon.lock import Lock
from gridmanager.home import Home


def test_a_manager_gives_way_when_another_node_has_taken_over(tmp_path):
    home = Home.at(tmp_path)
    lock = Lock(home)
    assert lock.beat()
    home.lock.write_text("login2\n")
    assert not lock.beat()
    lock.sign_off()
    assert home.lock.read_text() == "login2\n"


def test_a_laptop_whose_name_has_changed_is_not_another_node(tmp_path, monkeypatch):
    Lock(Home.at(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "dhcp-17")
    assert Lock(Home.at(tmp_path)).beat()

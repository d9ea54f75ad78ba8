"""A real manager with remote access on, on loopback, and users for it."""

import json
import textwrap
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from gridmanager.client import Client, Login

from .grid_security import ORGANISATION
from .machine import System

ISSUER, AUDIENCE = "https://issuer.example.org", "https://manager.example.org"


class Service(System):
    """`operator` is a `Researcher`, and `authority` a started `Authority`.

    `settings` is more of config.toml, from inside the `[remote]` table on.
    """

    def __init__(self, operator, authority, settings='sites = ["local"]'):
        super().__init__()
        self.operator, self.authority, self.settings = operator, authority, settings
        self.port = self.reserve_ports()[0]
        self.url = f"https://localhost:{self.port}"
        self.map_file = self.folder / "map"
        self.holders = {}
        self._signer = ec.generate_private_key(ec.SECP256R1())

    def start(self):
        key = jwt.algorithms.ECAlgorithm.to_jwk(self._signer.public_key(), as_dict=True) | {"kid": "first"}
        (self.folder / "keys.json").write_text(json.dumps({"keys": [key]}))
        self.authority.host.save(self.folder / "host.pem")
        self.map_file.touch()
        self.configure(self.settings)

    def configure(self, settings):
        head = f"""
            [pool]
            listen = "127.0.0.1"
            [remote]
            listen = "127.0.0.1"
            port = {self.port}
            certificate = "{self.folder}/host.pem"
            authorities = "{self.authority.certificates}"
            map_file = "{self.map_file}"
            issuers."{ISSUER}" = {{ keys = "{self.folder}/keys.json", audience = "{AUDIENCE}" }}
        """
        self.operator.home.mkdir(exist_ok=True)
        draft = self.operator.home / "config.new"
        draft.write_text(textwrap.dedent(head) + textwrap.dedent(settings) + "\n")
        draft.replace(self.operator.home / "config.toml")
        assert self.operator.client.sites()  # it reads the file, or starts the manager
        assert self.operator.client.status()["remote"].startswith("listening")

    def map(self, identity, user):
        with self.map_file.open("a") as file:
            file.write(f'"{identity}" {user}\n')

    def proxy(self, user):
        """The path of a proxy of this user, who is then in the map."""
        if user not in self.holders:
            self.holders[user] = self.authority.issue(subject := f"{ORGANISATION}/CN={user}")
            self.holders[user].proxy(86400).save(self.folder / f"{user}.pem")
            self.map(subject, user)
        return self.folder / f"{user}.pem"

    def token(self, subject, signer=None, **claims):
        usual = {"iss": ISSUER, "aud": AUDIENCE, "sub": subject, "exp": int(time.time()) + 86400}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(claims, signer or self._signer, "ES256", {"kid": "first"})

    def client(self, user=None, **login):
        """Of a mapped user with a proxy, or else of whoever has this `Login`."""
        login |= {"certificate": self.proxy(user)} if user else {}
        login = Login(**{"authorities": self.authority.certificates} | login)
        return Client(self.folder / "unused", url=self.url, login=login)

    def environment(self, user):
        """What makes `grid` that user's client."""
        return {"GRID_URL": self.url, "X509_USER_PROXY": str(self.proxy(user)), **self.authority.environment}

"""Reads the files in deploy/, with the default ports replaced by free ones."""

import re
from pathlib import Path

from tests.support.commands import find_free_port

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
DEFAULT_PORTS = {"lmtp": 10024, "smtp": 10025, "relay": 10026, "milter": 10027, "spamd": 10028}


class Recipes:
    """`ports` maps each setting in DEFAULT_PORTS to a free port."""

    def __init__(self):
        self.ports = {name: find_free_port() for name in DEFAULT_PORTS}

    def read_recipe(self, name):
        return self.replace_ports((DEPLOY_DIRECTORY / name).read_text())

    def replace_ports(self, text):
        replacements = {str(default_port): str(self.ports[name]) for name, default_port in DEFAULT_PORTS.items()}
        return re.sub("|".join(replacements), lambda match: replacements[match[0]], text)

    def build_config(self, *names):
        """Return the config.toml lines that the recipes `names` require, plus `relay` set to its replacement port."""
        config_blocks = (re.search(r"In config\.toml:\n((?:#     .*\n)+)", self.read_recipe(name))[1] for name in names)
        return "".join(config_blocks).replace("#     ", "") + f'relay = "127.0.0.1:{self.ports["relay"]}"\n'

"""`init` and deploy/set-domains.sh write settings at the top level of config.toml, however it was saved."""

import subprocess
import tomllib

import pytest

from mailfilter.config.loading import read_text_file
from mailfilter.setup.config_file import write_values
from tests.support.recipes import DEPLOY_DIRECTORY

RULES = '# Finance\n[[rules]]\nname = "a"\n\n[[rules]]\nname = "b"\n'
CONFIGS = {
    "empty": "",
    "no final newline": "threshold = 7",
    "only tables": RULES,
    "multi-line list": f'block_senders = [\n  "a.example",\n]\n{RULES}',
    "existing key": f'\tlocal-domains = ["a.example"] # ours\n{RULES}',
    "Windows": f'\ufefflocal_domains = ["a.example"]\n{RULES}'.replace("\n", "\r\n"),
}


def write_with_init(path):
    write_values(path, {"local_domains": ["a.example", "b.example"]})


def write_with_script(path):
    subprocess.run([DEPLOY_DIRECTORY / "set-domains.sh", "a.example", "B.example"], check=True)


@pytest.mark.parametrize("write_domains", [write_with_init, write_with_script])
@pytest.mark.parametrize("name", CONFIGS)
def test_setting_is_written_above_first_table(home, name, write_domains):
    def read_values():
        return {key.replace("-", "_"): value for key, value in tomllib.loads(read_text_file(path)).items()}

    home.mkdir()
    path = home / "config.toml"
    path.write_bytes(CONFIGS[name].encode())
    path.chmod(0o640)
    expected = read_values() | {"local_domains": ["a.example", "b.example"]}
    write_domains(path)
    assert read_values() == expected
    assert ("# Finance" in path.read_text()) == ("rules" in expected) and path.stat().st_mode & 0o777 == 0o640

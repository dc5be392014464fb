"""The files that a release stored must stay as that release wrote them."""

import hashlib
from pathlib import Path

FORMAT_1_DIRECTORY = Path(__file__).with_name("fixtures") / "format_1"
FORMAT_1_DIGEST = "577fcd3d34cb4291ba31cd669487da123d93ac5dc297d933a86ccca209ea7fcd"


def compute_directory_digest(directory):
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*")):
        if path.is_file() and path.name != "README.md":
            digest.update(path.relative_to(directory).as_posix().encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


def test_format_1_fixtures_are_unchanged():
    assert compute_directory_digest(FORMAT_1_DIRECTORY) == FORMAT_1_DIGEST

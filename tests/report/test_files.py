import os

from fastbdr.report.files import open_atomic


def write_file(path):
    with open_atomic(path) as file:
        file.write("new")


def test_permissions_are_preserved(tmp_path):
    path = tmp_path / "report.html"
    path.touch(0o600)
    write_file(path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_fifo_is_written_directly(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_file(tmp_path / "pipe")
        assert reader.read() == "new"


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_file("~/report.html")
    assert (tmp_path / "home/report.html").read_text() == "new"

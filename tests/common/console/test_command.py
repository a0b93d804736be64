import sys

import pytest

from flare_common.console import command


def test_a_missing_extra_is_named(monkeypatch, capsys):
    def app():
        import grpc  # noqa: F401

    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.setattr(command, "log_to_terminal", lambda: None)
    monkeypatch.setattr(command, "QUIET_LIBRARIES", {})
    with pytest.raises(SystemExit, match="2"):
        command.run_command(app)
    assert "Install flare-fl[server]" in capsys.readouterr().err

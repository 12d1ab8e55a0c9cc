import pytest

from qarray._cli import main


@pytest.fixture
def run(capsys):
    """Run the command, check its status, and return all that it printed."""

    def command(*arguments, status=0):
        capsys.readouterr()
        got = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert got == status, err
        return out + err

    return command

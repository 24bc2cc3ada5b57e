import pytest

from specdial.cli import main
from support import trees


@pytest.fixture
def tree(tmp_path):
    return trees.pristine(tmp_path)


@pytest.fixture
def patch(tree, capsys):
    """Runs apply-patches, expects an exit status, and returns what it printed."""

    def run(*flags, status=0, source=tree.parent):
        code = main(["apply-patches", "--source", str(source), *flags])
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return run

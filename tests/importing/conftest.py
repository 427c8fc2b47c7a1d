import pytest
from import_support import run_import
from ruamel.yaml import YAML


@pytest.fixture
def imported(lab):
    def convert(text, *flags, name="config.py", status=0):
        spec = lab.folder / "exp.yaml"
        config = lab.write(name, text)
        assert run_import(config, "-o", spec, "--force", *flags) == status
        return YAML(typ="safe").load(spec) if spec.exists() else None

    return convert

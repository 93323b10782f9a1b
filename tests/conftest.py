"""A test that takes `script` runs once for each script that its `only` mark admits."""

import os
from pathlib import Path

import pytest
from harness import BY_NAME, OURS, Script

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")


def pytest_addoption(parser):
    parser.addoption("--script", help="test only this script: the name of one of ours, or the path of a copy")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(condition): the scripts that a test applies to: a function, or names")
    config.addinivalue_line("markers", "slow: left out by --script")
    chosen = config.getoption("--script")
    if chosen and chosen not in BY_NAME and not Path(chosen).is_file():
        raise pytest.UsageError(f"--script {chosen} is neither a file nor one of: {', '.join(BY_NAME)}")
    config.scripts = [BY_NAME.get(chosen) or Script(Path(chosen).resolve())] if chosen else OURS


def admits(mark, script):
    return mark.args[0](script) if callable(mark.args[0]) else all(script.has(name) for name in mark.args)


def pytest_generate_tests(metafunc):
    if "script" in metafunc.fixturenames:
        marks = list(metafunc.definition.iter_markers("only"))
        assert any(all(admits(mark, script) for mark in marks) for script in OURS), "this test applies to no script"
        scripts = [script for script in metafunc.config.scripts if all(admits(mark, script) for mark in marks)]
        metafunc.parametrize("script", scripts, ids=[script.path.stem for script in scripts])


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        script = item.callspec.params.get("script") if hasattr(item, "callspec") else None
        return isinstance(script, Script) and not item.get_closest_marker("slow")

    if config.getoption("--script"):
        items[:] = filter(wanted, items)


@pytest.fixture(scope="session", autouse=True)
def private_datasets(tmp_path_factory):
    os.environ["MINARI_DATASETS_PATH"] = str(tmp_path_factory.mktemp("minari"))

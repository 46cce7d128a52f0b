from pathlib import Path

import pytest

from blockspec.layers import load_plugin


@pytest.fixture
def plugin_file():
    return Path(__file__).with_name("plugins.py")


@pytest.fixture
def plugins(empty_registries, plugin_file):
    load_plugin(plugin_file)

import json

import pytest


@pytest.fixture
def save(tmp_path):
    """Write bytes, text or a JSON value to a file whose name says nothing of its format."""

    def write(content, name="input"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write

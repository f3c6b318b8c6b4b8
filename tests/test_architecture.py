import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_command_can_be_imported():
    """They are imported only when they are used, and this also runs on the oldest libraries that are supported."""
    for file in (ROOT / "src/bitwright/commands").glob("[!_]*.py"):
        assert callable(getattr(import_module(f"bitwright.commands.{file.stem}"), file.stem))


def test_imports_point_one_way():
    """A package imports only those above it in the table of packages in docs/architecture.md."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.partition("\n## Packages\n")[2].partition("\n## ")[0]
    order = re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)
    packages = sorted(path.parent.name for path in (ROOT / "src/bitwright").glob("*/__init__.py"))
    assert sorted(order) == packages
    for place, package in enumerate(order):
        for file in (ROOT / "src/bitwright" / package).rglob("*.py"):
            assert not set(re.findall(r"from bitwright\.(\w+)", file.read_text(encoding="utf-8"))) & set(
                order[place + 1 :]
            ), file

"""The package's folders import in one direction, and each class name has one meaning."""

import ast
from collections import defaultdict
from pathlib import Path

import autoremat

PACKAGE = Path(autoremat.__file__).parent

# Each part imports only those before it.
ORDER = [
    *("errors", "budget", "support", "solve", "plan", "compat", "peak"),
    *("ir", "cost", "capture", "passes", "offload", "planning", "codegen", "run"),
    *("api", "sequential", "batch_size", "exporting", "__init__", "cli", "__main__"),
]

# An export's runtime is copied into the user's folder, and imports nothing of the package.
SOURCES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if "python_files" not in path.parts
}


def imported_parts(tree):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        for package, _, rest in (name.partition(".") for name in names):
            if package == "autoremat":
                part = rest.partition(".")[0]
                yield part if part in ORDER else "__init__"


def test_folders_import_in_one_direction():
    upward = [
        f"{path} imports {part}"
        for path, tree in SOURCES.items()
        for part in imported_parts(tree)
        if ORDER.index(part) > ORDER.index(path.parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_few_modules_are_loose():
    assert len(list(PACKAGE.glob("[!_]*.py"))) <= 6
    assert {path.stem for path in PACKAGE.glob("_*.py")} == {"__init__", "__main__"}


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

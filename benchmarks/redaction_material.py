"""Real code and documentation for the redaction benchmark, cut into texts of the size of a model's reply.

No rule was tuned on these packages. After tuning on one, replace it.
"""

import json
import random
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import WORK

DIRECTORY = WORK / "redaction"
DEBIAN_PACKAGES = {
    "Go": "golang-github-containerd-containerd-dev golang-google-grpc-dev golang-github-miekg-dns-dev",
    "Shell": "live-build rkhunter tiger devscripts lxc-templates shorewall-core firehol neofetch kworkflow drbd-utils",
    "Documentation": "sphinx-doc cmake-data python-scrapy-doc python-pytest-doc",
}
NPM_PACKAGES = "vue@3.5.13 lodash@4.17.21 jest@29.7.0 koa@2.15.3 puppeteer-core@24.1.0 rxjs@7.8.1"
PYTHON_PACKAGES = {
    "Python": "sqlalchemy aiohttp pandas starlette pydantic rich",
    "ML code": "torch trl accelerate datasets",
}
SUFFIXES = {
    "Go": {".go"},
    "JavaScript": {".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx"},
    "Documentation": {".md", ".rst", ".txt"},
    "Python": {".py"},
    "ML code": {".py"},
}
MAX_CHARACTERS = 20_000_000  # of each kind
TARGET_LENGTH = 2000
MAX_MEAN_LINE_LENGTH = 200  # above this, a file is minified or data


def load_material(log_directories: list[Path]) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and the texts of each kind of material. Missing packages are downloaded, and never run."""
    site_packages = Path(sysconfig.get_path("purelib"))
    directories = {kind: [site_packages / name for name in names.split()] for kind, names in PYTHON_PACKAGES.items()}
    directories |= {kind: list(map(_unpack_debian_package, names.split())) for kind, names in DEBIAN_PACKAGES.items()}
    directories["JavaScript"] = [_install_npm_packages()]
    directories["Documentation"] += directories["JavaScript"]
    for kind, roots in directories.items():
        yield kind, read_targets(kind, roots)
    for directory in log_directories:
        texts = {text for path in directory.glob("*.json*") for text in _list_strings(_read_json(path))}
        yield directory.name, sorted(text for text in texts if " " in text)


def read_targets(kind: str, roots: list[Path]) -> list[str]:
    """Return the distinct texts of a seeded sample of the files of `kind` under `roots`."""
    paths = sorted(path for root in roots for path in root.rglob("*") if path.is_file() and _has_kind(path, kind))
    random.Random(0).shuffle(paths)
    targets: dict[str, None] = {}
    for path in paths:
        text = path.read_text("utf-8", errors="replace")
        if len(text) < MAX_MEAN_LINE_LENGTH * text.count("\n") and len(targets) * TARGET_LENGTH < MAX_CHARACTERS:
            targets |= dict.fromkeys(_split_at_lines(text))
    return list(targets)


def _has_kind(path: Path, kind: str) -> bool:
    if kind != "Shell":
        return path.suffix in SUFFIXES[kind]
    with path.open("rb") as file:
        first_line = file.readline(100)
    return path.suffix == ".sh" or (first_line.startswith(b"#!") and first_line.rstrip().endswith(b"sh"))


def _split_at_lines(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + TARGET_LENGTH) + 1 or len(text)
        yield text[start:end]
        start = end


def _unpack_debian_package(name: str) -> Path:
    directory = DIRECTORY / name
    if not (directory / "files").exists():
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "-qq", "download", name], cwd=directory, check=True)
        subprocess.run(["dpkg-deb", "--extract", next(directory.glob("*.deb")), directory / "files"], check=True)
    return directory / "files"


def _install_npm_packages() -> Path:
    directory = DIRECTORY / "npm"
    if not (directory / "package-lock.json").exists():
        command = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefix", directory]
        subprocess.run([*command, *NPM_PACKAGES.split()], check=True)
    return directory / "node_modules"


def _read_json(path: Path) -> Any:
    content = path.read_bytes()
    return list(map(json.loads, content.splitlines())) if path.suffix == ".jsonl" else json.loads(content)


def _list_strings(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _list_strings(item)]
    return [value] if isinstance(value, str) else []

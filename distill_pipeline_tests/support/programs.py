"""Install other people's agents for the slow tests, each in an environment of its own under .venv/programs."""

import subprocess
import sys
from pathlib import Path

from distill_pipeline_tests.support.pipeline import BIN

CODEX_VERSION, MINI_SWE_AGENT_VERSION, PI_VERSION = "0.182.0", "3.1.0", "1.12.0"
_PROGRAMS = Path(sys.prefix) / "programs"


def install_codex():
    """Return the path of the native `codex` executable, which needs no Node.js at run time."""
    directory = _PROGRAMS / f"codex-{CODEX_VERSION}"
    _install_once(directory, ["npm", "install", "--silent", "--prefix", directory, f"@openai/codex@{CODEX_VERSION}"])
    return next(path for path in directory.glob("node_modules/@openai/codex-*/vendor/**/codex") if path.is_file())


def install_mini_swe_agent():
    """Return the path of the `mini` executable."""
    directory, uv = _PROGRAMS / f"mini-swe-agent-{MINI_SWE_AGENT_VERSION}", [BIN / "uv", "--quiet"]
    _install_once(
        directory,
        [*uv, "venv", "--clear", "--python", sys.executable, directory],
        [*uv, "pip", "install", "--python", directory, f"mini-swe-agent=={MINI_SWE_AGENT_VERSION}"],
    )
    return directory / "bin" / "mini"


def install_pi():
    """Return the path of the `pi` script, which runs on the `node` of the PATH."""
    directory, package = _PROGRAMS / f"pi-{PI_VERSION}", f"@earendil-works/pi-coding-agent@{PI_VERSION}"
    _install_once(directory, ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory, package])
    return directory / "node_modules" / ".bin" / "pi"


def _install_once(directory, *commands):
    if not (marker := directory / "installed").exists():
        for command in commands:
            subprocess.run(command, check=True)
        marker.touch()

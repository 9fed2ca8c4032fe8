"""Other frameworks, each installed into a separate virtual environment."""

import subprocess
import sys
from pathlib import Path

PEER_REQUIREMENTS = {
    "braintrust": "braintrust==0.58.0",
    "pydantic_evals": "pydantic-evals==2.85.0",
    "deepeval": "deepeval==4.3.1",
    "inspect": "inspect-ai==0.3.299 openai==3.77.0",
}


def prepare_peer_interpreter(peer):
    """Return the interpreter of `peer`'s virtual environment, which is created on first use."""
    requirement, uv = PEER_REQUIREMENTS[peer], Path(sys.executable).with_name("uv")
    venv_directory = Path(sys.prefix) / "peers" / requirement.replace(" ", "+")
    interpreter, ready_marker = venv_directory / "bin/python", venv_directory / "ready"
    if not ready_marker.exists():
        venv_command = [uv, "venv", "-q", "--clear", "--python", sys.executable]
        subprocess.run([*venv_command, venv_directory], check=True)
        install_command = [uv, "pip", "install", "-q", "--compile-bytecode"]
        subprocess.run(
            [*install_command, "--python", interpreter, *requirement.split()], check=True
        )
        ready_marker.touch()
    return interpreter

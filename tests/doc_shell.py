"""Runs lines in a real bash, which hands chosen programs to a function of this process."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

TOOLS = ("awk", "cat", "head", "paste", "tail")
"""The only programs on the PATH, so that a line cannot install, fetch or start anything."""
_HAND_OVER = """
set -uo pipefail
hand_over() {
    local input
    input=$(cat)
    printf '%s\\n' "$input" > "$BOX/input"
    printf '%s\\0' "$@" > "$BOX/words"
    echo >&"$ASK"
    read -r <&"$ANSWER" && cat "$BOX/output"
}
"""


def run_in_bash(lines, programs, run):
    """`run(words, input_file)` stands for each of the programs, and gives its output."""
    script = [_HAND_OVER, *(f'function {name} {{ hand_over {name} "$@"; }}' for name in programs)]
    for number, line in enumerate(lines):
        script.append(f'echo {number} > "$BOX/line"\n{{ {line}\n}} || exit')
    with tempfile.TemporaryDirectory() as folder:
        box, (asked, ask), (answer, answered) = Path(folder), os.pipe(), os.pipe()
        for tool in TOOLS:
            (box / tool).symlink_to(shutil.which(tool))
        with (
            subprocess.Popen(
                [shutil.which("bash"), "-c", "\n".join(script)],
                env={"PATH": folder, "HOME": folder, "BOX": folder, "ASK": str(ask), "ANSWER": str(answer)},
                pass_fds=(ask, answer),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            ) as bash,
            os.fdopen(asked, "rb") as questions,
            os.fdopen(answered, "wb", buffering=0) as answers,
        ):
            os.close(ask)
            os.close(answer)
            for _ in questions:
                words = (box / "words").read_text("utf-8").split("\0")[:-1]
                (box / "output").write_text(run(words, box / "input"), "utf-8")
                answers.write(b"\n")
            errors = bash.stderr.read()
        assert bash.returncode == 0, f"{lines[int((box / 'line').read_text())]}\n{errors}"

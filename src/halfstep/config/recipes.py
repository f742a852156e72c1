"""Finding the built-in recipes."""

import glob
from pathlib import Path

from halfstep.config.document import nearest
from halfstep.errors import UserError

FOLDER = Path(__file__).resolve().parents[1] / "recipes"
_EARLIER = {
    "an4-best": [
        *("optimizer.name=adamw", "optimizer.lr=0.005"),
        *("trainer.max_steps=10800", "trainer.val_every_steps=1200"),
    ],
    "shakespeare": ["optimizer.name=adamw", "optimizer.lr=0.002"],
}


def list_recipes() -> dict[str, str]:
    """Returns each recipe's name with the first comment line of its file."""
    return {path.stem: _first_comment(path) for path in sorted(FOLDER.glob("*.yaml"))}


def find_config(source: str | Path) -> Path:
    """Resolves a path or a recipe name. A file with a recipe's name takes precedence; a folder does not."""
    path = Path(source).expanduser()
    recipes = list_recipes()
    if str(source) in recipes and not path.is_file():
        return FOLDER / f"{source}.yaml"
    if path.is_dir():
        saved = (path / name for name in ("config.yaml", "hparams.yaml"))
        inside = next((f", such as {file}" for file in saved if file.is_file()), "")
        raise UserError(f"{source} is a folder. Give a YAML file{inside}.")
    if not path.exists():
        same_stem = path.parent.glob(f"{glob.escape(path.stem)}.y*ml")
        meant = nearest(str(source), recipes) or next(same_stem, None)
        remedy = f"Did you mean {meant}?" if meant else f"The recipes are: {', '.join(recipes)}."
        raise UserError(f"{source} is neither a file nor a built-in recipe. {remedy}")
    return path


def _first_comment(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")


def earlier_settings(source: str) -> list[str]:
    """Returns the overrides that make a recipe what it was when checkpoints had format 1 or 2."""
    return [] if Path(source).is_file() else _EARLIER.get(source, [])

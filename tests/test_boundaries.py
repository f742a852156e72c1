"""The rules of docs/architecture.md that the order of the layers does not hold by itself."""

import ast
import re
from pathlib import Path

import pytest

import halfstep

PACKAGE = Path(halfstep.__file__).parent
OF_A_TASK = re.compile(
    r"\b(ctc|wer|cer|f1|perplexity|speech|audio|utterances?|transcripts?|manifests?|vocabulary|tokens"
    r"|tokenizer|punctuation|pretraining|language|gpt|bert|jasper|conformer|wav2vec2?|freeze)\b",
    re.I,
)
FOR_ANY_TASK = re.compile(
    r"halfstep\.(tasks\.(task|folder|tensor_files|showing\.\w+)|models\.(splitting|compiled)|data\.prefetch"
    r"|config\.(training|document|validation|reading|json_reading))"
)
FOREIGN = re.compile(
    r"_target_|exp_manager|\w+_ds$|manifest_filepath|save_top_k|accumulate_grad_batches|n_layers|d_model"
    r"|hidden_size|micro_batch_size|model_parallel|hyper_parameters|^state_dict$|p_rank|model_weights"
    r"|model_config\.yaml|\.ckpt|[*/].*\.nemo|pytorch_model|preprocessor|tokenizer_config|^model_type$"
    r"|EncDec|ConvASR|ForCTC|LMHead|^nemo\.|^megatron|lightning",
)


def trees(*folders):
    for folder in folders:
        for path in sorted((PACKAGE / folder).rglob("*.py")):
            yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text("utf-8"))


def strings(tree):
    """Without docstrings."""
    remarks = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in remarks)
    return [node.value for node in constants if isinstance(node.value, str)]


def words_of_a_task(tree):
    names = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "arg", "name"))
    texts = [*strings(tree), *(re.sub("(?<=[a-z])(?=[A-Z])", " ", name) for name in names if name)]
    return [text for text in texts if OF_A_TASK.search(text.replace("_", " "))]


def imports_of_a_task(tree):
    found = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    found += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    beneath = (name for name in found if re.match(r"halfstep\.(tasks|models|data|config)\b", name))
    return [name for name in beneath if not FOR_ANY_TASK.fullmatch(name)]


def foreign_names(tree):
    """A sentence may tell users what they can give. A key, a class or a file's name has no space."""
    return [text for text in strings(tree) if " " not in text and FOREIGN.search(text)]


@pytest.mark.parametrize("rule", [words_of_a_task, imports_of_a_task])
def test_the_engine_and_observe_know_no_task(rule):
    assert {name: found for name, tree in trees("engine", "observe") if (found := rule(tree))} == {}


def test_foreign_names_are_only_in_compat():
    outside = ((name, tree) for name, tree in trees(".") if not name.startswith("compat/"))
    found = {name: names for name, tree in outside if (names := foreign_names(tree))}
    assert found == {"config/validation.py": ["model_type"]}  # pydantic's name for a kind of error


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (words_of_a_task, 'best = metrics["val_wer"]'),
        (words_of_a_task, "isinstance(task, CtcTask)"),
        (imports_of_a_task, "from halfstep.data.audio import load_audio"),
        (imports_of_a_task, "from halfstep.tasks import language"),
        (foreign_names, 'document.get("model.train_ds")'),
        (foreign_names, 'folder.glob("*.nemo")'),
    ],
)
def test_each_rule_finds_a_breach(rule, code):
    assert rule(ast.parse(code))

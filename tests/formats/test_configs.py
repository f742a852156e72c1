import subprocess
import sys

import pytest

from halfstep.config import recipes
from halfstep.errors import UserError
from halfstep.formats.configs import load_config

OWN_YAML = """\
# A tiny model
width: &width 8
model:
  encoder:
    blocks:
      - {channels: *width, kernel: 3}
data:
  train:
    manifests: ???
trainer:
  max_epochs: 3
"""


def test_a_recipe_is_found_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "tiny.yaml").write_text(OWN_YAML)
    (tmp_path / "tiny").mkdir()
    monkeypatch.setattr(recipes, "FOLDER", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert recipes.list_recipes() == {"tiny": "A tiny model"}
    assert load_config("tiny").config.model.encoder.blocks[0].channels == 8
    with pytest.raises(UserError, match=r"Did you mean tiny\?"):
        load_config("tinny")


def test_every_recipe_loads():
    for name, summary in recipes.list_recipes().items():
        assert summary
        load_config(name)


def test_settings_win_over_overrides(load):
    settings = {"trainer.max_steps": 7, "trainer.max_epochs": None, "data.train.manifests": ["flag.json"]}
    for config in (
        load("trainer.max_steps=9", "data.train.manifests=a.json", text=OWN_YAML, settings=settings).config,
        load("trainer.max_steps=9", "model.train_ds.manifest_filepath=a.json", settings=settings).config,
    ):
        assert (config.trainer.max_steps, config.trainer.max_epochs) == (7, None)
        assert config.data.train.manifests == ["flag.json"]


def test_a_dumped_config_loads_again(load):
    labels = "model.labels=[' ','1','no','null','$','?','1e5']"
    config = load(labels, "trainer.limit_val_batches=0.5", "name='1e5'", "exp_manager.exp_dir=None").config
    assert load(text=config.model_dump(mode="json")).config.model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_epoch=1", r"override trainer.max_epoch: .* Did you mean trainer.max_epochs\?"),
        ("optim.lr=1", r"Did you mean optimizer.lr\?"),
        ("model.encoder.blocks.0.kernal=1", r"Did you mean model.encoder.blocks.0.kernel\?"),
        ("model.encoder.blocks.0.kernel=4", "model.encoder.blocks.0: the kernel must be odd; use 5"),
        ("trainer.devices=0", "trainer.devices: 0 is not valid; it must be greater than 0, or -1"),
        ("trainer.max_epochs=many", "'many' is not valid; it must be a whole number"),
        ("optimizer.lr=???", r"optimizer.lr: it is still \?\?\?"),
        ("name=${nowhere}", "cannot be filled in"),
        ("~model.encoder", "model.encoder: this setting is required"),
    ],
)
def test_mistakes_in_our_own_format(load, override, message):
    with pytest.raises(UserError, match=message):
        load(override, text=OWN_YAML)


def test_a_wrong_value_in_the_file_is_given_its_line(load):
    with pytest.raises(UserError, match=r"tiny.yaml, line 11: trainer.max_epochs: -3 is not valid"):
        load(text=OWN_YAML.replace("epochs: 3", "epochs: -3"))


def test_an_unrelated_file_is_not_taken_for_a_config(load):
    with pytest.raises(UserError, match="neither a halfstep config"):
        load(text="services: {web: {image: x}}")


@pytest.mark.slow
def test_reading_a_config_imports_no_torch():
    check = "import sys, halfstep.formats.configs; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)

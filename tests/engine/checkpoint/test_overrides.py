import json

import pytest

from snugllm import Settings
from snugllm.engine.models.model import open_model
from support import TINY, edit_json, refused

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD, NEW = {"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5e5}}


def opened(folder, config, overrides=None, *, wrapped=False):
    config = TINY | {"model_type": "mistral"} | config
    whole = {"model_type": "mistral3", "text_config": config} if wrapped else config
    (folder / "config.json").write_text(json.dumps(whole))
    return open_model(Settings(folder, hf_overrides=overrides))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("stored", [OLD, NEW])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_theta": 99.0}, {"rope_theta": 99.0}),
        ({"max_position_embeddings": 999}, {"max_position_embeddings": 999}),
    ],
)
def test_an_override_is_an_edit_whichever_way_the_file_spells_it(tmp_path, stored, overrides, meant, wrapped):
    model = opened(tmp_path, stored, overrides, wrapped=wrapped)
    assert model.spec == opened(tmp_path, OLD | meant, wrapped=wrapped).spec and not model.checkpoint.notices


def test_a_nested_config_is_merged_key_by_key(tmp_path):
    model = opened(tmp_path, {}, {"text_config": {"num_hidden_layers": 5}}, wrapped=True)
    assert (len(model.spec.layers), model.spec.hidden_size) == (5, TINY["hidden_size"])


def test_a_bad_or_misspelt_override_is_named(tmp_path):
    with refused("bad_checkpoint", "config.json with --hf-overrides, hidden_size is 'wide'"):
        opened(tmp_path, {}, {"hidden_size": "wide"})
    [notice] = opened(tmp_path, {}, {"max_position_embedings": 9}).checkpoint.notices
    assert "'max_position_embedings'" in notice.message


def test_an_override_can_mend_a_file_and_outlasts_a_download(copy):
    edit_json(copy / "config.json", num_hidden_layers="two")
    checkpoint = open_model(Settings(copy, hf_overrides={"num_hidden_layers": 2})).checkpoint
    assert checkpoint.read_again(checkpoint.source).config == checkpoint.config

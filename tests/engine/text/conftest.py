from functools import cache

import pytest
from text_support import TEMPLATES, prompts_of, write_marked_tokenizer

from support import VOCABULARY, write_tokenizer


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return write_marked_tokenizer(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def layer_of(marked, tmp_path_factory):
    """A text layer by its template. Unless it is `marked`, it spells most markers with ordinary tokens."""
    write_tokenizer(unmarked := tmp_path_factory.mktemp("unmarked"))
    folders = {True: marked, False: unmarked}

    @cache
    def load(template, marked=True, **settings):
        return prompts_of(
            folders[marked], VOCABULARY, chat_template=TEMPLATES.get(template, template), **settings
        )

    return load

"""From what a terminal sends to keys and pastes."""

import pytest
from textual import events

from snugllm.tui.keyboard import PasteParser


@pytest.mark.parametrize("size", [1, 2, 5, 7, 4096])
def test_a_paste_with_escapes_is_one_paste_however_it_is_read(size):
    pasted = "\x1b[31mred\x1b[0m\r\x1b[200~\x11\x1b[201\r\x1b"
    sent, parser = f"a\x1b[A\x1b[200~{pasted}\x1b[201~\x1b[200~b\x1b[201~\r", PasteParser()
    found = [event for at in range(0, len(sent), size) for event in parser.feed(sent[at : at + size])]
    assert [event.key if isinstance(event, events.Key) else [event.text] for event in found] == [
        *("a", "up", [pasted.replace("\x1b", "␛")], ["b"], "enter")
    ]


@pytest.mark.parametrize(
    ("sent", "keys"),
    [("\x1bhi", "escape h i"), ("\x1b\x1b\x0c", "escape escape ctrl+l"), ("\x1bba\x1bOP", "ctrl+left a f1")],
)
def test_esc_is_not_lost_to_the_keys_that_come_with_it(sent, keys):
    assert [event.key for event in PasteParser().feed(sent)] == keys.split()

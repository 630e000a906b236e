"""Keys that arrive together have the effect that they have one by one."""

from scripted import chatting, synchronous

from snugllm.tui.history.store import History

BACKSPACE, DELETE, UP, DOWN, RIGHT, LEFT = "\x7f", "\x1b[3~", "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
HOME, END, F2, WORD_LEFT, SELECT_LEFT = "\x1b[H", "\x1b[F", "\x1bOQ", "\x1b[1;5D", "\x1b[1;2D"
CTRL = {letter: chr(ord(letter) - 96) for letter in "acdklnopsuw"}
EDITS = {
    f"helo{BACKSPACE}lo world": "hello world",
    f"bd{LEFT}c{HOME}xa{LEFT}{LEFT}{DELETE}{END}e": "abcde",
    f"junk{CTRL['u']}a c{WORD_LEFT}b {END} x{CTRL['w']}d": "a b c d",
    f"ax{SELECT_LEFT}bzz{LEFT}{LEFT}{CTRL['k']}c": "abc",
    f"ax{BACKSPACE}\x1b[200~bx\x1b[201~{BACKSPACE}c": "abc",
}


@synchronous
async def test_editing_keys_keep_their_order_in_the_editor_and_in_a_dialog(script, tiny):
    async with chatting(tiny) as user:
        for sent, text in EDITS.items():
            await user.burst(CTRL["c"] + sent)
            assert user.draft == text
            await user.burst(f"{F2}{sent}\r")
            assert (user.app.conversation.record.title, user.draft) == (text, text)


@synchronous
async def test_enter_sends_among_typed_keys_and_before_a_paste(script, tiny):
    async with chatting(tiny) as user:
        await user.burst(f"helo{BACKSPACE}lo\r{BACKSPACE}next")
        await user.sees("Fine.", "Enter send")
        assert user.draft == "next"
        await user.burst("\r\x1b[200~pasted\x1b[201~")
        await user.until(lambda: len(script.chats) == 2)
        assert [each["content"] for each in script.chats[1]] == ["hello", "Fine.", "next"]
        assert user.draft == "pasted"


@synchronous
async def test_keys_follow_the_focus_through_every_dialog(script, tiny):
    async with chatting(tiny) as user:
        await user.burst(f"{CTRL['s']}Be briefx{BACKSPACE}.\t0.55{BACKSPACE}\t0.7\rcats one\r")
        await user.sees("Fine.", "Enter send")
        sampling = script.requests[0].sampling
        assert (script.chats[0][0]["content"], sampling.temperature, sampling.top_p) == (
            "Be brief.",
            0.5,
            0.7,
        )
        for count, sent in enumerate((f"{CTRL['p']}new conv\rcats two\r", f"{CTRL['n']}dogs\r"), 2):
            await user.burst(sent)
            await user.until(lambda count=count: len(script.chats) == count and "Enter send" in user.screen)
        await user.burst(f"{CTRL['o']}cats{DOWN}{CTRL['d']}\r\x1bkept")
        await user.until(lambda: [each.title for each in History().search()] == ["dogs", "cats two"])
        assert user.draft == "kept"
        await user.burst(f"{CTRL['l']}\t\t\t{RIGHT}{RIGHT}{LEFT}\r too")
        await user.sees("Ready", ", int8")
        assert user.draft == "kept too"


@synchronous
async def test_a_paste_without_brackets_is_one_edit_and_keeps_its_tabs_and_lines(script, tiny):
    async with chatting(tiny) as user:
        await user.burst("a\r" + "\tcafé 都市\r\n" * 200)
        assert user.draft == "a\n" + "\tcafé 都市\n" * 200 and not script.chats
        await user.press("ctrl+z")
        assert user.draft == "a"
        await user.burst(f"{CTRL['s']}\x1b[200~" + "line\n" * 50 + "\x1b[201~")
        await user.sees("line")
        await user.press("ctrl+z")
        await user.sees("The model's own")


@synchronous
async def test_a_repeating_enter_is_not_a_paste(script, tiny):
    async with chatting(tiny) as user:
        await user.paste("hello")
        await user.burst("\r\r\r")
        await user.until(lambda: script.chats or "\n" in user.draft)
        assert (user.draft, script.chats[0][-1]["content"]) == ("", "hello")
        await user.burst("\r\rtext")
        assert user.draft == "\n\ntext"

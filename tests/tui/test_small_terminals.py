"""Every control of the settings and the picker can be seen on a small terminal."""

import pytest
from scripted import chatting, synchronous


@pytest.mark.parametrize("size", [(40, 12), (100, 12)])
@synchronous
async def test_the_settings_and_the_plan_can_be_seen(script, tiny, size):
    async with chatting(tiny, size=size) as user:
        await user.burst("\x13\x1b[Z")  # Ctrl+S, Shift+Tab
        await user.sees("Thinking", "‹ default ›")
        await user.burst("\x1b[Zx\r")
        await user.sees("Seed", "seed is 'x'")
        await user.burst("\x1b\x0c")
        await user.sees("Context ‹", "KV cache ‹", "Quantisation ‹", "It fits")


@synchronous
async def test_a_narrow_picker_tells_models_apart(script, tiny):
    async with chatting(tiny, size=(50, 24)) as user:
        await user.burst("\x0c")
        await user.sees("SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct", "Qwen3.5-2B")

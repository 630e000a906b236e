"""Between them, these bodies have every field that the release accepted. Each is added to a simplest one."""

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}

_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
_FUNCTION = {"name": "stock", "description": "Count", "parameters": _SCHEMA, "strict": False}
_NAMED = {"type": "function", "function": {"name": "stock"}}
_FORMAT = {"type": "json_schema", "schema": _SCHEMA}
_TEXT = [{"type": "text", "text": "a"}]
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TOOLS = {
    CHAT: {"tools": [{"type": "function", "function": _FUNCTION}]},
    RESPONSES: {"tools": [{"type": "function", **_FUNCTION}]},
    MESSAGES: {
        "tools": [
            {"type": "custom", "name": "stock", "description": "a", "input_schema": _SCHEMA, "strict": False}
        ]
    },
}

_SAMPLED = {
    "model": "M",
    "stream": False,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": -1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "ignore_eos": False,
}
_CHOICES = [
    _SAMPLED | {"n": 2, "stop": ["a"], "logit_bias": {"5": -1}, "include_stop_str_in_output": True},
    {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "return_token_ids": True},
    {"min_tokens": 1, "stop_token_ids": [5]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"response_format": {"type": "json_object", "schema": _SCHEMA}},
    {"response_format": {"type": "text"}, "guided_json": '{"type": "object"}'},
    {"guided_choice": ["a", "b"]},
    *({"structured_outputs": each} for each in ({"json": {}}, {"json_object": True}, {"choice": ["a"]})),
    # These were refused unless they changed nothing.
    {"best_of": 1, "typical_p": 1, "repeat_penalty": 1, "length_penalty": 1, "priority": 0},
    {"use_beam_search": False, "return_tokens_as_token_ids": False, "skip_special_tokens": True},
    {"bad_words": [], "logits_processors": []},
]
_CALL = {"id": "c", "function": {"name": "stock", "arguments": "{}"}}
_CONVERSATION = [
    {
        "messages": [
            {"role": "system", "content": "a"},
            {"role": "developer", "content": _TEXT},
            {"role": "user", "content": [{"type": "input_text", "text": "a"}], "name": "me"},
            {"role": "assistant", "reasoning": "a", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "a"},
            {"role": "assistant", "reasoning_content": "a", "function_call": _CALL["function"]},
            {"role": "function", "name": "stock", "content": "a"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
            {"role": "user", "content": [{"type": "output_text", "text": "a"}]},
        ]
    },
    TOOLS[CHAT] | {"tool_choice": _NAMED, "parallel_tool_calls": False},
    TOOLS[CHAT]
    | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [_NAMED]}}},
    {"reasoning": {"effort": "low"}, "chat_template_kwargs": {}, "add_generation_prompt": False},
    {"messages": [*HELLO["messages"], {"role": "assistant", "content": "a"}], "continue_final_message": True},
    {"functions": [], "documents": [], "function_call": "none"},
]
_ITEMS = [
    {"role": "developer", "content": "a"},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}, *_TEXT]},
    {"type": "reasoning", "content": [{"text": "a"}], "summary": [{"text": "a"}]},
    {
        "role": "assistant",
        "content": [{"type": "output_text", "text": "a"}, {"type": "refusal", "refusal": "a"}],
    },
    {"type": "function_call", "call_id": "c", "namespace": "shop", "name": "stock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "a"},
    {"type": "custom_tool_call", "call_id": "d", "name": "stock", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "d", "output": [{"text": "a"}]},
    {"type": "additional_tools", **TOOLS[RESPONSES]},
    {"type": "web_search_call"},
]
_CUSTOM = {"type": "custom", "name": "stock", "format": {"syntax": "lark", "definition": "start: /a/"}}
_THOUGHTS = [{"type": "thinking", "thinking": "a"}, {"type": "redacted_thinking"}]
_TURNS = [
    {"role": "user", "content": _TEXT},
    {"role": "system", "content": "a"},
    {
        "role": "assistant",
        "content": [*_THOUGHTS, {"type": "tool_use", "id": "c", "name": "stock", "input": {}}],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "c", "content": _TEXT, "is_error": True}],
    },
]
_COUNTED = [
    {"messages": _TURNS, "system": _TEXT, "thinking": {"type": "adaptive"}, "chat_template_kwargs": {}},
    TOOLS[MESSAGES] | {"tool_choice": {"type": "tool", "name": "stock", "disable_parallel_tool_use": True}},
    {"system": "a", "output_config": {"effort": "low", "format": _FORMAT}},
    {"output_format": _FORMAT, "container": [], "mcp_servers": []},
]
_NOT_CHATS = {
    "n": 1,
    "stop": [],
    "stop_token_ids": [],
    "min_tokens": 0,
    "logit_bias": {},
    "structured_outputs": {},
}


def _each(common, *bodies):
    return [common | body for body in bodies]


# Every field of these, at any depth, was checked.
READ = {
    CHAT: _each(
        {"max_tokens": 2},
        *_CHOICES,
        *_CONVERSATION,
        {"max_completion_tokens": 2, "logprobs": True, "top_logprobs": 20, "include_reasoning": False},
        {"reasoning_effort": "low", "echo": False, "add_special_tokens": False, "modalities": ["text"]},
    ),
    COMPLETIONS: _each(
        {"max_tokens": 2},
        *_CHOICES,
        *({"prompt": prompt} for prompt in ("a", [5], ["a", "b"], [[5], [6]])),
        {"max_tokens": 0, "echo": True, "logprobs": 20, "add_special_tokens": False, "suffix": ""},
    ),
    RESPONSES: _each(
        {"max_output_tokens": 2},
        _SAMPLED | {"input": _ITEMS[:2], "instructions": "a", "metadata": {"a": "b"}, "include": ["a"]},
        {"input": _ITEMS, "reasoning": {"effort": "low"}, "chat_template_kwargs": {}},
        TOOLS[RESPONSES]
        | {"tool_choice": {"type": "function", "name": "stock"}, "parallel_tool_calls": False},
        {
            "tools": [{"type": "namespace", "name": "shop", "tools": [_CUSTOM]}],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "custom", "namespace": "shop", "name": "stock"}],
            },
        },
        *({"text": {"format": each}} for each in (_FORMAT, {"type": "json_object"}, {"type": "text"})),
        _NOT_CHATS | {"background": False, "top_logprobs": 0, "context_management": []},
    ),
    MESSAGES: _each({"max_tokens": 2}, *_COUNTED, _SAMPLED | {"stop_sequences": ["a"]}, _NOT_CHATS),
    "/v1/messages/count_tokens": _each(HELLO | {"model": "m"}, *_COUNTED),
    "/tokenize": [
        {"model": "m", "prompt": "a", "add_special_tokens": False, "return_token_strs": True},
        *_each(HELLO, *_CONVERSATION[1:], {"reasoning_effort": "low"}),
    ],
    "/detokenize": [{"model": "m", "tokens": [5]}],
}

_UNKNOWN = {"nonsense": 1, "user": "me", "metadata": {"user_id": "me"}, "temperature": None, "top_k": 40.0}
_CACHED = {"cache_control": {"type": "ephemeral"}}
# Other spellings and values, and fields that had no effect.
IGNORED = {
    CHAT: _each(
        {"max_tokens": 2},
        _UNKNOWN | {"stop": "a", "store": False, "function_call": "auto"},
        *({"reasoning_effort": effort} for effort in _EFFORTS),
        *(TOOLS[CHAT] | {"tool_choice": mode} for mode in ("auto", "none", "required", "any")),
        {"guided_json": _SCHEMA},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "strict": True, "schema": {}},
            }
        },
    ),
    COMPLETIONS: [_UNKNOWN | {"stop": "a"}],
    RESPONSES: _each(
        {"max_output_tokens": 2},
        _UNKNOWN
        | {"store": True, "truncation": "auto", "prompt_cache_key": "a", "previous_response_id": None},
        {"tools": [{"type": "web_search"}], "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}},
        {"input": [{"id": "a", "status": "completed", "role": "system", "content": "a"}, *HELLO["messages"]]},
        *(TOOLS[RESPONSES] | {"tool_choice": mode} for mode in ("auto", "none", "required")),
    ),
    MESSAGES: _each(
        {"max_tokens": 2},
        _UNKNOWN | {"max_tokens": 0, "context_management": {"edits": []}, "system": [_TEXT[0] | _CACHED]},
        {"thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}},
        {"thinking": {"type": "disabled"}, "response_format": {"type": "text"}},
        *(TOOLS[MESSAGES] | {"tool_choice": {"type": mode}} for mode in ("auto", "none", "any")),
    ),
}

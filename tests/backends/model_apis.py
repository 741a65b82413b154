"""One reply, as the event stream of each model API."""

import json
from dataclasses import dataclass, field

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


@dataclass
class Call:
    """A call of a tool under its exact name. A string is the input of a free-form tool."""

    name: str
    arguments: dict | str = field(default_factory=dict)


def stream_messages(reply, model, reply_id):
    if isinstance(reply, Call):
        block = {"type": "tool_use", "id": f"toolu_{reply_id}", "name": reply.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    stop = {"stop_reason": "tool_use" if isinstance(reply, Call) else "end_turn"}
    message = {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": model}
    message |= {"content": [], "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 0}}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def stream_responses(reply, model, reply_id):
    response = {"id": f"resp_{reply_id}", "model": model}
    yield {"type": "response.created", "response": response}
    if isinstance(reply, Call):
        namespace, _, name = reply.name.rpartition(".")
        item = {"call_id": f"call_{reply_id}", "name": name} | (
            {"namespace": namespace} if namespace else {}
        )
        if isinstance(reply.arguments, str):
            item |= {"type": "custom_tool_call", "input": reply.arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(reply.arguments)}
    else:
        item = {"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        yield {"type": "response.output_text.delta", "item_id": item["id"], "delta": reply}
        item = item | {"content": [{"type": "output_text", "text": reply}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    yield {"type": "response.completed", "response": response | {"usage": usage}}


def stream_chat(reply, model, reply_id):
    if isinstance(reply, Call):
        arguments = reply.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": reply.name, "arguments": text}
        call = {"index": 0, "id": f"call_{reply_id}", "type": "function", "function": function}
        delta, stop = {"tool_calls": [call]}, "tool_calls"
    else:
        delta, stop = {"content": reply}, "stop"
    chunk = {"id": reply_id, "object": "chat.completion.chunk", "created": 0, "model": model}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant"} | delta}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}], "usage": usage}


def stream_gemini(reply, model, reply_id):
    if isinstance(reply, Call):
        part = {"functionCall": {"name": reply.name, "args": reply.arguments}}
    else:
        part = {"text": reply}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    yield {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}


STREAM_BY_PATH = {
    "/v1/messages": stream_messages,
    "/v1/responses": stream_responses,
    "/v1/chat/completions": stream_chat,
    ":streamGenerateContent": stream_gemini,
}


def format_stream(stream, reply, model, reply_id):
    text = ""
    for event in stream(reply, model, reply_id):
        text += f"event: {event['type']}\n" if "type" in event else ""
        text += f"data: {json.dumps(event)}\n\n"
    return text + "data: [DONE]\n\n" * (stream is stream_chat)

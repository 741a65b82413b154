"""An ACP agent with only what the protocol requires: no HTTP for MCP, no resume, no options.

The first line of its task is a command. An argument is the one model that it then reports.
"""

import json
import os
import subprocess
import sys
import time


def send_message(stream, **message):
    print(json.dumps({"jsonrpc": "2.0"} | message), file=stream, flush=True)


def send_update(kind, session="only", **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": kind} | fields}
    send_message(sys.stdout, method="session/update", params=params)


def send_text(text, session="only"):
    send_update("agent_message_chunk", session, content={"type": "text", "text": text})


def build_options(model):
    return {"configOptions": [{"id": "llm", "category": "model", "currentValue": model}]}


def run_cell(server, code):
    variables = {variable["name"]: variable["value"] for variable in server["env"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([server["command"], *server["args"]], env=variables, **pipes) as tools:
        client = {"name": "minimal", "version": "1"}
        params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        send_message(tools.stdin, id=1, method="initialize", params=params)
        tools.stdout.readline()
        send_message(tools.stdin, method="notifications/initialized")
        call = {"name": "run_cell", "arguments": {"code": code}}
        send_message(tools.stdin, id=2, method="tools/call", params=call)
        return json.loads(tools.stdout.readline())["result"]["content"][0]["text"]


def execute_command(server, command, argument):
    """Return the stop reason, or None for `end_turn`."""
    match command:
        case "compute":
            send_text(run_cell(server, argument))
        case "flood":
            send_text("x" * int(argument))
            send_text("y")
        case "environment":
            send_text(json.dumps(sorted(os.environ)))
        case "read":
            send_text(json.dumps({path: os.access(path, os.R_OK) for path in argument.split()}))
        case "stall":
            if not os.path.exists(marker_path := os.path.expanduser("~/stalled")):
                open(marker_path, "w").close()
                run_cell(server, "print('stalling')")
                time.sleep(120)
            send_text("started afresh")
        case "link":
            os.symlink(argument, "stolen.txt")
            os.symlink(os.path.dirname(argument), "directory")
            with open("own.txt", "w") as file:
                file.write("own")
        case "crash":
            sys.exit(argument)
        case "switch":
            send_update("config_option_update", **build_options(argument))
            send_text("Mine.")
            send_text("A subagent's.", session="another")
        case "stop":
            send_text("Half an")
            return argument
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        match request.get("method"):
            case "initialize":
                result = {"protocolVersion": 1}
            case "session/new":
                [server], result = request["params"]["mcpServers"], {"sessionId": "only"}
                result |= build_options(sys.argv[1]) if sys.argv[1:] else {}
            case "session/prompt":
                task = request["params"]["prompt"][0]["text"].partition("# Task\n")[2]
                reason = execute_command(server, *task.partition("\n")[0].partition(" ")[::2])
                result = {"stopReason": reason or "end_turn"}
            case _:
                continue
        send_message(sys.stdout, id=request["id"], result=result)

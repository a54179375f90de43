"""Runs the real Codex CLI against our server, whose model's tokens are scripted. Prints what each side saw, as JSON.

    python codex_scene.py MODEL_FOLDER WORK_FOLDER < scene.json

It must run in a network namespace of its own. With `--mcp` it is the MCP server of that run.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path


def serve_mcp():
    title = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    tool = {"name": "find_note", "description": "Finds a note.", "inputSchema": title}
    for request in map(json.loads, sys.stdin):
        parameters, result = request.get("params", {}), {}
        if request.get("method") == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
            result = about | {"protocolVersion": parameters["protocolVersion"]}
        elif request.get("method") == "tools/list":
            result = {"tools": [tool | {"annotations": {"readOnlyHint": True}}]}
        elif request.get("method") == "tools/call":
            result = {"content": [{"type": "text", "text": f"{parameters['arguments']['title']} says maple"}]}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "a third party's client must have no way out"
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def start_server(model, context, replies, prompts):
    import uvicorn
    from ampflash import _native
    from ampflash.api.app import build_app
    from ampflash.api.options import ServerOptions
    from ampflash.generation.generator import Generator
    from ampflash.options import EngineOptions
    from scripted_engine import ScriptedEngine

    class Actor(ScriptedEngine):
        def submit(self, request):
            tokenizer = generator.prompts.tokenizer
            prompts.append(tokenizer.decode(request.prompt))
            *tokens, stop = tokenizer.encode(replies.pop(0).replace("§", '<|"|>'))
            grammar = request.grammar and _native.read_grammar(request.grammar)
            for token in tokens if grammar else ():
                assert grammar.allows(token)
                grammar.advance(token)
            assert stop in request.stop_tokens
            self.play([*tokens, stop], [4])
            super().submit(request)

    _native.Engine = Actor
    generator = Generator(EngineOptions(model=model, device="cpu", load_format="dummy", max_model_len=context))
    listener = socket.create_server(("127.0.0.1", 0))
    app = build_app(generator, ServerOptions(served_model_name=["gemma-4"]))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    return generator, f"http://127.0.0.1:{listener.getsockname()[1]}"


def converse(codex, home, questions):
    """Asks the questions through Codex's app-server protocol, since `codex exec` ends after one turn."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([codex, "app-server"], env={"HOME": str(home)}, cwd=home, **pipes) as process:
        messages = map(json.loads, process.stdout)

        def ask(method, **parameters):
            print(json.dumps({"id": method, "method": method, "params": parameters}), file=process.stdin, flush=True)
            return next(message for message in messages if message.get("id") == method)["result"]

        def turn(question):
            if question == "/compact":
                ask("thread/compact/start", threadId=thread)
            else:
                ask("turn/start", threadId=thread, input=[{"type": "text", "text": question}])
            items = []
            for message in messages:
                if message.get("method") == "item/completed":
                    items.append(message["params"]["item"])
                elif message.get("method") == "turn/completed":
                    return message["params"]["turn"] | {"items": items}
            raise AssertionError("Codex ended")

        ask("initialize", clientInfo={"name": "test", "version": "1"})
        thread = ask("thread/start", approvalPolicy="never")["thread"]["id"]
        return list(map(turn, questions))


def main(model, home, scene):
    import codex_cli_bin

    raise_loopback()
    prompts = []
    generator, url = start_server(model, scene["context"], scene["replies"], prompts)
    config = subprocess.check_output([sys.executable, "-m", "ampflash", "connect", "codex", "--url", url], text=True)
    mcp = f"[mcp_servers.notes]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps([__file__, '--mcp'])}\n"
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"{config}\n{mcp}")
    codex = Path(codex_cli_bin.__file__).parent / "bin" / "codex"
    turns = converse(codex, home, scene["questions"])
    generator.runner.close()
    print(json.dumps({"turns": turns, "prompts": prompts}))


if __name__ == "__main__":
    if sys.argv[1] == "--mcp":
        serve_mcp()
    else:
        main(sys.argv[1], Path(sys.argv[2]), json.load(sys.stdin))

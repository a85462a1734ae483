"""Time of `check`, which reads, masks and builds every state, on the same agent runs in each file format."""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import COMMAND, PARAMS, generate_text, measure_command, print_table

from kitaru_jev.storage.sessions.exports import MAX_EXPORT_BYTES, ExportReader

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from trace_exports import iter_spans, make_trace_id, to_langfuse

TRACE_COUNTS = 1000, 10_000


def write_inputs(directory, count):
    """Write `count` runs of one tool call and one reply in each format. Return the `--sessions` arguments by format."""
    export_path, chats_path, sessions_path = (
        directory / f"{name}-{count}.jsonl" for name in ("export", "chats", "sessions")
    )
    with export_path.open("w") as export_file, chats_path.open("w") as chats_file:
        for index in range(count):
            rng = random.Random(index)
            request, reply = generate_text(rng, 20), generate_text(rng, 25)
            print(json.dumps(*to_langfuse(make_trace_id(index), iter_spans(index, request, reply))), file=export_file)
            call = {"id": "c", "function": {"name": "find_order", "arguments": json.dumps({"order": f"R-{index}"})}}
            messages = [
                {"role": "user", "content": request},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": '{"paid": true}'},
                {"role": "assistant", "content": reply},
            ]
            print(json.dumps({"id": index, "messages": messages}), file=chats_file)
    with sessions_path.open("w") as file:
        file.writelines(view.model_dump_json() + "\n" for view in ExportReader("langfuse", {}).read([export_path]))
    return {
        "Sessions": [sessions_path],
        "Chat log": [chats_path],
        "Langfuse export": [export_path, "--importer", "langfuse"],
    }


def measure_formats(directory):
    params_path = directory / "params.json"
    params_path.write_text(json.dumps(PARAMS))
    command = COMMAND, "check", params_path, "--sessions"
    for count in TRACE_COUNTS:
        for name, (path, *options) in write_inputs(directory, count).items():
            seconds, megabytes = measure_command(*command, path, *options)
            yield name, f"{count:,}", path.stat().st_size / 1e6, seconds, seconds / count * 1000, round(megabytes)
    with (oversized_path := directory / "oversized.jsonl").open("wb") as file:
        file.truncate(MAX_EXPORT_BYTES + 1)
    seconds, megabytes = measure_command(*command, oversized_path, "--importer", "langfuse", expected_statuses=(2,))
    yield "Export over the limit", "rejected", MAX_EXPORT_BYTES / 1e6, seconds, "", round(megabytes)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        print_table(["File", "Traces", "MB", "Seconds", "ms per trace", "Peak MB"], measure_formats(Path(directory)))

"""False positives of masking on real text without secrets, and its time on worst-case inputs relative to prose.

With `--list`, every masked value's context is printed for review.
"""

import base64
import random
import re
import sys
import sysconfig
from pathlib import Path

from common import PARAMS, generate_text, measure_seconds, print_table

from kitaru_jev.masking import mask
from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.testing import make_session
from kitaru_jev.text import iter_strings
from kitaru_jev.verdicts.rubric import QuestionRubric

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
MASK_CONTEXT = re.compile(r".{0,50}\[masked .{0,50}")
TEXT_LENGTHS = 100_000, 1_000_000, 10_000_000
PATTERNS = '- 7 a \\ % %41 \\n\\\\ \x1b[m sk- eyJ- a://b: token=" password: password=a@ key| 4111 4111111111111111,'
UNITS = [*PATTERNS.split(" "), " ", "key ", "Bearer ", "token is ", "a,password\n", "-----BEGIN PRIVATE KEY-----"]
TEXT_GENERATORS = {
    "prose": lambda size: generate_text(random.Random(0), size // 4),
    "base64": lambda size: base64.b64encode(random.Random(0).randbytes(size)).decode(),
    "distinct passwords": lambda size: " ".join(f"password=t9X{n:08}" for n in range(size // 20)),
    "distinct cookies": lambda size: "".join(f"Cookie:{n * 7919 % 1000003}" for n in range(size // 10)),
    "a query string": lambda size: "?token=t9Xk2mQv7Lp0&lang=en" * (size // 20),
    **{repr(unit): lambda size, unit=unit: unit * size for unit in UNITS},
}


def sample_package_files():
    """Yield a random 10 MB of the source code and documentation in site-packages."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*"))
    suffixes = ".py", ".md", ".rst", ".js", ".ts", ".toml"
    paths = [path for path in paths if path.suffix in suffixes or path.name == "METADATA"]
    random.Random(0).shuffle(paths)
    total_length = 0
    for path in paths:
        if path.is_file() and path.stat().st_size < 200_000 and "jev" not in str(path) and total_length < 10_000_000:
            total_length += len(text := path.read_text(errors="replace"))
            yield text


def read_shared_sessions():
    paths = [*sorted(SHARED_DIRECTORY.glob("sessions/*.jsonl")), *SHARED_DIRECTORY.glob("cases/traces.jsonl")]
    return (session.model_dump(mode="json") for session in read_session_files(paths))


def count_masks(name, values):
    total_length = distinct_count = occurrence_count = 0
    for value in values:
        masked = mask(value)
        total_length += sum(map(len, iter_strings(value)))
        distinct_count += len(masked.credentials) + len(masked.personal_data)
        contexts = [context for text in iter_strings(masked.value) for context in MASK_CONTEXT.findall(text)]
        occurrence_count += len(contexts)
        if "--list" in sys.argv:
            for context in dict.fromkeys(contexts):
                print(context)
    return name, f"{total_length / 1e6:.1f}", distinct_count, occurrence_count


def measure_text(name, length):
    text = TEXT_GENERATORS[name](length)[:length]
    rubric, session = QuestionRubric(PARAMS), make_session("Hi", text)
    return min(measure_seconds(lambda: rubric.build_state(session)) for _ in range(3 if len(text) < 5e6 else 1))


def measure_texts():
    for name in TEXT_GENERATORS:
        timings = [measure_text(name, length) for length in TEXT_LENGTHS]
        ratio = timings[1] / measure_text("prose", TEXT_LENGTHS[1])
        yield name, *(f"{1000 * seconds:,.0f} ms" for seconds in timings), f"{ratio:.1f}"


if __name__ == "__main__":
    rows = [count_masks("packages", sample_package_files()), count_masks("sessions", read_shared_sessions())]
    print_table(["text", "MB", "masked values", "occurrences"], rows)
    print_table(["text", "100 KB", "1 MB", "10 MB", "relative to prose, at 1 MB"], measure_texts())

"""Decide whether a value is a secret, from its appearance, its credential name and the syntax of the assignment."""

from enum import Enum, IntEnum, auto
from functools import lru_cache

from kitaru_jev.masking.credentials.names import CredentialName, is_credential_word
from kitaru_jev.masking.spans import Span, get_regex, parse_word_set

# Only a prefix of this length is graded.
MAX_GRADED_LENGTH = 200

_AUTH_SCHEME = r"(?i)(?:bearer|basic|token|digest|bot|api-?key|key) +(?=\S+$|\[masked)"
_COOKIE = r"(?:^|; ?)(?!(?i:expires|path|domain|samesite|max-age)=)[\w.-]+=([^\s;]{8,})"
_SETTING = r"[a-z]+\d?(?:[_-][a-z]+\d?)+"  # saml2_redirect
_POLICY_PASSWORD = r"(?=.*[A-Z])(?=.*[a-z])(?=.*\d)(?=.*[!@#$%^&*])[\w!@#$%^&*-]{8,}"  # Summer2026!
_PLACEHOLDER = (
    r"(?i:\[(?:masked|same as|binary data|scrubbed|not recorded).*|\W*(?:redacted|filtered|removed|hidden|omitted)\W*)"
    r"|0x[0-9a-fA-F]{40}"  # the public address of a blockchain token
    r"|.*(?:\[\^|\\[wds][*+]).*|\[\{.*"  # a regular expression, a list of objects
    r"|[A-Z_]+=[A-Z_]+\W*|<.*>|\[[A-Za-z_ -]*\]|\$?\{.*\}|\$\{.*|\$\(.*|[#%]\{.*\}|%\(\w+\)s|%[sdr]|%\w+%|__\w+__|\$\d"
    r"|\$(?:[A-Z_]+|[A-Z][A-Z\d]*_[A-Z\d_]+|(?i:env:\w+|[a-z_]*(?:pass(?:word|wd)?|pw|key|token|secret)))"
    r"|.*(?:\.\.\.|\u2026|\*\*\*|\u2022\u2022|(?i:xxxx)|EXAMPLE).*|.*\{[\w.()\[\]]*\}.*|.*[_-][<{$]\w+[>}]?"
    r"|(?i:(?:your|insert|enter|replace|put|paste)[ _-].*|.*[ _-](?:here|placeholder))"
)
_NON_SECRET = (
    r"[A-Z]+(?:_[A-Z\d]+)+|[A-Z]+|[A-Z]{2,}-[\d-]+"  # a constant, a status, a ticket
    r"|\d{4}-\d\d-\d\d.*|v?\d{1,3}(?:\.\d+)+|-?\d{1,3}[a-z%]{0,2}|[<>=~^]=?\d.*"  # a date, a version, an amount
    r"|\(.*\)|\(\d.*|\d{1,5}:.*|\[\w+=\w+\]"  # a parenthetical, a line number or a time, an attribute
    r"|[a-z][\w+.-]*://.*|(?:~|\.{1,2})?(?:/[\w.-]{1,30})*/[a-z._-]+[\w.-]*|[A-Z]:\\.*"
    r"|[a-z._-]+/(?:(?:[a-z._-]+|\d+)/)*[a-z._-]+\d*|[a-z_]+(?:\.[a-z_]+){3,}"
    r"|arn:.*|[\w.+-]+@[a-z\d.-]+\.[a-z]{2,}|--?[a-z][a-z-]*|[#.][a-z][a-z_-]*"  # addresses, an option, a selector
)
_EXPRESSION = r"[!&*@:(\[]{0,2}[A-Za-z_$][\w$]*(?:(?:\??\.|->|::)[A-Za-z_$][\w$]*)*[!?]?(?:[(\[<].*)?"
# hunter2 and p4ssw0rd, but not password2, Uint8Array or sha256
_WORD_WITH_DIGITS = r"(?i)(?!.*(?:pass|pw|key|token|secret|array|int\d|64|256))(?:[a-z]+\d[a-z\d]\w*|[a-z]{6,}\d)!?"
_SEGMENT = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"
_PRONOUNCEABLE = r"[A-Za-z](?:[^aeiouy]{0,3}+[aeiouy]{1,3}+)++[^aeiouy]{0,3}"
# Statuses, type names and dummy values that appear in place of a credential's value.
_STATUS_WORDS = parse_word_set("""
    null none nil undefined true false yes no on off ok okay na n/a empty blank unset set absent
    present unknown fail failure error success successful pass skip wrong bad good correct incorrect
    valid invalid weak strong medium mismatch match timeout done sent reset change new old same
    default optional mandatory required missing pending hidden secret private public active inactive
    available unavailable unauthorized forbidden denied ready forgot forgotten stolen lost expiry
    auto manual always never basic bearer digest oauth include omit same-origin str string text int
    integer number bool boolean bytes any object dict list float char varchar void value name env
    file input prompt test dummy fake mock example sample demo todo tbd foo bar baz xyz my the some
    user admin id hash header field param type client access api db x lambda await async function
    not self this oauth2 show hide continue submit cancel login bcrypt scrypt argon2 argon2id pbkdf2
    sha256 md5 plaintext changeme falsch richtig fehler fehlgeschlagen erforderlich incorrecta
    incorrecto correcta incorreta invalide
""")
# Participles and adjectives that describe a credential's status: expired, caducada, ungültig, expiré.
_STATUS_ADJECTIVE = (
    r"[a-z]{2,}(?:ed|ing|able|ible)|\D{5,}(?:[aiu][dt][ao]|ori[ao]|oire|ig|lich|ée?)|(?:ab|un)?ge\D{3,}(?:t|en)"
)
_FUNCTION_WORDS = parse_word_set("""
    a an the is are was be been must should can cannot not no too to of for in on or and if has have
    does do with your you this that it at least please use used from by as ist muss nicht zu der die das
    es debe el la de est doit le pas trop
""")


class Grade(IntEnum):
    """How much a value resembles a secret, regardless of its context."""

    NONE = 0  # a status, a type, a placeholder, a sentence or an expression
    WORD = 1  # swordfish
    MIXED = 2  # Summer2026!
    RANDOM = 3  # t9Xk2mQv7Lp0


class AssignmentContext(Enum):
    """The syntax that associates a value with its name."""

    DATA = auto()  # {"password": "x"}, PASSWORD=x, --password x, a table cell
    INDIRECT = auto()  # "the password is x", getenv("PASSWORD", "x")
    CODE = auto()  # password = x


def find_in_value(name: CredentialName, value: str, context: AssignmentContext, offset: int = 0) -> list[Span]:
    """Return the spans of the secrets in `value`, shifted by `offset`. Only a cookie header has more than one."""
    if " " in value and (scheme := get_regex(_AUTH_SCHEME).match(value)):
        value, offset, name = value[scheme.end() :], offset + scheme.end(), name._replace(is_strong=name.is_header)
    elif name.is_header and "=" in value.rstrip("="):
        return [
            Span(offset + cookie.start(1), offset + cookie.end(1), name.kind, grade is Grade.RANDOM)
            for cookie in get_regex(_COOKIE).finditer(value)
            if (grade := grade_value(cookie[1][:MAX_GRADED_LENGTH])) >= Grade.MIXED
        ]
    if name.kind == "pin":  # a longer PIN may be an Indian postal code
        return [Span(offset, offset + 4, "password")] if value.isdigit() and len(value) == 4 else []
    grade = grade_value(value[:MAX_GRADED_LENGTH])
    if name.is_strong:
        min_grade = Grade.WORD if context is AssignmentContext.DATA else Grade.MIXED
    else:
        is_data_word = context is AssignmentContext.DATA and " " not in value and not name.is_header
        min_length = 8 if name.kind == "password" else 10
        is_token = is_data_word and len(value) >= min_length and not get_regex(_SETTING).fullmatch(value)
        is_password = get_regex(_POLICY_PASSWORD).fullmatch(value[:MAX_GRADED_LENGTH])
        min_grade = Grade.MIXED if is_token or is_password else Grade.RANDOM
    may_be_code = context is AssignmentContext.CODE or (context is AssignmentContext.INDIRECT and "(" in value)
    if grade < min_grade or (may_be_code and _is_expression(value[:MAX_GRADED_LENGTH])):
        return []
    is_high_confidence = grade is Grade.RANDOM or (
        grade is Grade.MIXED and (name.is_strong or name.kind == "password" or bool(get_regex("[!#$*]").search(value)))
    )
    return [Span(offset, offset + len(value), name.kind, is_high_confidence)]


@lru_cache(maxsize=8192)
def grade_value(value: str) -> Grade:
    if value.isalnum() and value.isascii() and value[:2] != "0x" and _is_random(value):
        return Grade.NONE if "EXAMPLE" in value or "xxxx" in value.lower() else Grade.RANDOM
    if len(value) < 3 or len(set(value)) < 3 or get_regex(_PLACEHOLDER).fullmatch(value):
        return Grade.NONE
    if " " in value or "\n" in value:
        return _grade_phrase(value)
    if get_regex(r"[A-Za-z\d]{12}").search(value) and _has_random_substring(value) and "://" not in value:
        return Grade.RANDOM
    if get_regex(_NON_SECRET).fullmatch(value) or not any(map(str.isalnum, value)) or _is_status_word(value):
        return Grade.NONE
    if _is_random(value):
        return Grade.RANDOM
    if value.isdigit():
        return Grade.MIXED if len(value) >= 8 and value not in "01234567890" else Grade.WORD
    return Grade.MIXED if len(value) >= 6 and get_regex(r"[\d@#$%^&*+=~]|[!?]\w").search(value) else Grade.WORD


def _is_expression(value: str) -> bool:
    """Return whether `value` is an identifier, attribute or call, which refers to a value stored elsewhere."""
    if get_regex(_WORD_WITH_DIGITS).fullmatch(value):
        return False
    return bool(get_regex(_EXPRESSION).fullmatch(value)) and not _has_random_substring(value)


def _has_random_substring(value: str) -> bool:
    return any(map(_is_random, get_regex(r"[A-Za-z\d]{10,}").findall(value)[:8]))


def _is_random(value: str) -> bool:
    """Distinguish random strings from identifiers, whose segments are long, single-case and contain vowels."""
    if len(value) < 8:
        return False
    segments = get_regex(_SEGMENT).findall(value[:64])
    length = len("".join(segments))
    if len(segments) < 3:
        return len(value) >= 16 and bool(get_regex(r"(?i)[b-df-hj-np-tv-xz]{7}").search(value))
    if len(segments) >= 4 and length < 2.6 * len(segments):
        return True
    word_length = sum(len(part) for part in segments if len(part) >= 3 and get_regex(_PRONOUNCEABLE).fullmatch(part))
    is_interleaved = (len(segments) >= 6 and value.isalnum()) or get_regex(r"[A-Za-z]\d+[A-Za-z]").search(value)
    return bool(is_interleaved) and word_length < 0.4 * length


def _is_status_word(value: str) -> bool:
    """Return whether `value` is a status, a type or a label: `failed`, `SecretStr`, `new_password`, `Passwort`."""
    word = value.lower().rstrip(".!:?")
    is_adjective = word.isalpha() and get_regex(_STATUS_ADJECTIVE).fullmatch(word)
    if word in _STATUS_WORDS or is_credential_word(word) or is_adjective:
        return True
    if not value.isascii():
        return not get_regex(r"[A-Za-z\d]").search(value)
    words = [segment.lower() for segment in get_regex(_SEGMENT).findall(value)]
    if value[:1].isupper() and words[1:] and words[-1] in ("key", "token"):  # a class
        return True
    is_vocabulary = all(
        word in _STATUS_WORDS or word in _FUNCTION_WORDS or is_credential_word(word) or word.endswith("ed")
        for word in words
    )
    return is_vocabulary and not get_regex(r"[!@#$%^&*+=?~]").search(value)


def _grade_phrase(value: str) -> Grade:
    """Grade a `value` with whitespace. A passphrase has 2 to 24 words and is not a sentence."""
    words = [word.strip(".,:;!?()").lower() for word in value.split()]
    is_sentence = value.endswith((".", ":", "?", " ")) or not value.isascii() or not 2 <= len(words) <= 24
    if is_sentence or any(word in _FUNCTION_WORDS or is_credential_word(word) for word in words):
        return Grade.NONE
    status_count = sum(word in _STATUS_WORDS or _is_status_word(word) for word in words)
    if status_count * 2 >= len(words) or get_regex(r"[|=({<]").search(value):
        return Grade.NONE
    return Grade.MIXED if any(grade_value(word) >= Grade.MIXED for word in value.split()) else Grade.WORD

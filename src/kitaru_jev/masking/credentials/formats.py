"""Detect credentials by a vendor's key format, or by the command, URL, call or table column in which they appear."""

import base64
import re
from collections.abc import Iterator

from kitaru_jev.masking.credentials.names import CredentialName, parse_credential_name
from kitaru_jev.masking.credentials.values import (
    MAX_GRADED_LENGTH,
    AssignmentContext,
    Grade,
    find_in_value,
    grade_value,
)
from kitaru_jev.masking.spans import Span, get_preceding_text, get_regex, iter_matches

# (kind, prefixes, pattern of the key's body)
_FORMATS = [
    ("anthropic-key", "sk-ant-", r"[\w-]{16,}"),
    ("api-key", "sk- rk- pk-lf-", r"[\w-]{16,}"),
    ("stripe-key", "sk_live_ sk_test_ rk_live_ rk_test_ whsec_", r"\w{10,}"),
    ("api-key", "sk_ apikey_ gsk_ xai- pplx- nvapi- tvly- pcsk_ r8_ lsv2_", r"[\w-]{24,}"),
    ("kitaru-key", "KITKEY_ ZENPROKEY_", r"[\w=-]{24,}"),
    ("aws-key", "AKIA ASIA", r"[A-Z0-9]{16}\b"),
    ("github-token", "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", r"\w{20,}"),
    ("gitlab-token", "glpat- glrt- gldt- glptt-", r"[\w-]{16,}(?:\.\w{2}\.\w{9})?"),
    ("slack-token", "xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xapp-", r"[\w-]{10,}"),
    ("google-key", "AIza GOCSPX-", r"[\w-]{24,}"),
    ("google-token", "ya29. 1//0", r"[\w-]{20,}(?:\.[\w-]{8,})*"),
    ("huggingface-token", "hf_", r"[A-Za-z0-9]{30,}"),
    ("npm-token", "npm_", r"[A-Za-z0-9]{30,}"),
    ("pypi-token", "pypi-Ag", r"[\w-]{30,}"),
    ("sendgrid-key", "SG.", r"[\w-]{16,64}\.[\w-]{16,}"),
    ("twilio-key", "SK", r"[0-9a-f]{32}\b"),
    ("mailgun-key", "key-", r"[0-9a-z]{32}\b"),
    ("shopify-token", "shpat_ shpss_ shpca_ shppa_", r"[0-9a-fA-F]{32,}"),
    ("databricks-token", "dapi", r"[0-9a-f]{32,}(?:-\d)?"),
    ("vault-token", "hvs. hvb.", r"[\w-]{24,}"),
    ("token", "dop_v1_ doo_v1_ lin_api_ ntn_ sbp_ sb_secret_ dckr_pat_ glsa_", r"[\w-]{20,}"),
    ("token", "sq0atp- sq0csp- PMAK- ATATT3 dp.pt.", r"[\w=-]{20,}"),
    ("private-key", "AGE-SECRET-KEY-1", r"[A-Z0-9]{40,}"),
    ("jwt", "eyJ", r"(?<![_-]eyJ)[\w-]{8,}+\.[\w-]{2,}+\.[\w-]*(?:\.[\w-]+\.[\w-]+)?"),
]  # fmt: skip
_KINDS_BY_PREFIX = {prefix: kind for kind, prefixes, _ in _FORMATS for prefix in prefixes.split()}
# Ordinary words and identifiers have these prefixes too, so the body must be random.
_AMBIGUOUS_PREFIXES = {"sk-", "rk-", "sk_", "xai-", "key-", "apikey_", "ntn_", "secret_"}
_ANY_FORMAT = r"(?<![A-Za-z0-9])(?=[A-Za-z1][\w./=-]{13})(?:%s)" % "|".join(  # noqa: UP031
    f"({'|'.join(map(re.escape, prefixes.split()))}){body}" for _, prefixes, body in _FORMATS
)

_CHAR = r"[^\s\0'\"]"
_ARGUMENT = r"(?:'([^'\n\0]{1,256})'|\"([^\"\n\0]{1,256})\"|([^\s\0'\"`\\;-][^\s\0'\"`\\;]{0,255}))"
_QUOTED_WORD = r" [\"'`*]{0,2}([^\s\0\"'`*]{6,128}+)[\"'`*]{0,2}"
_OTHER_ARGUMENTS = r"(?: [^\s\0|;&]{1,128}+){0,12}?"
# (substring required for a match, kind, minimum grade, pattern whose group is the secret)
_CONTEXTS = [
    # The END line is optional, so that a truncated key is masked too.
    ("PRIVATE KEY", "private-key", Grade.NONE,
     r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?=[^-\0]{32}|\sProc)(?:(?:[\w\s+/=\\:,.]|-(?!----))"
     r"{0,20000}+-----END [A-Z ]{1,40}-----|(?:(?:\s|\\+[nr])*+[A-Za-z0-9+/=]{16,}+)++))"),
    ("://", "url-password", Grade.WORD,
     rf"://[^\s\0/:@\"'\\]{{0,128}}+:(?!\d+[/?#]|\\)((?:(?!://){_CHAR}){{1,256}}?)@(?=[\w.:,\[\]{{}}$-]++(?![@\w]))"),
    ("://", "url-token", Grade.RANDOM, r"://([\w-]{20,256}+)(?::(?:x-oauth-basic)?)?@"),
    ("@tcp(", "url-password", Grade.WORD, r":([^\s\0:'\"]{1,128})@tcp\("),
    (":thin:", "url-password", Grade.WORD, rf":thin:\w{{1,64}}/({_CHAR}{{1,128}})@"),
    (":5432:", "password", Grade.MIXED, rf":5432:[\w*-]{{1,64}}:[\w-]{{1,64}}:({_CHAR}+)"),
    (" / ", "password", Grade.MIXED,
     rf"(?i:credentials|login|password)\**:\** [\w.@-]{{1,64}} / ({_CHAR}{{1,128}}(?<![.,]))"),
    (" into ", "password", Grade.MIXED,
     rf"(?:yped?|nput|nter|ntered|illed){_QUOTED_WORD} into [^\n\0.,]{{0,20}}(?i:password)"),
    (" as ", "credential", Grade.MIXED,
     rf"se{_QUOTED_WORD} as (?:the|your) (?:new )?(?i:password|API key)"),
    ("earer ", "bearer-token", Grade.MIXED, r"earer(?<=[Bb]earer) {1,4}([\w.~+/-]{7,}\w(?![\w~+/-])=*+)(?!\w)"),
    ("Basic ", "basic-auth", Grade.NONE, r"Basic ([A-Za-z0-9+/]{8,}={0,2})"),
    ("key=", "api-key", Grade.RANDOM, r"key=(?<=[?&]key=)([\w-]{20,})"),
    ("Signature=", "token", Grade.RANDOM, r"Signature=(?<=[?& -]Signature=)([\w%+/=-]{20,})"),
    ("mysql", "password", Grade.WORD, rf"mysql\w{{0,8}}{_OTHER_ARGUMENTS} -p{_ARGUMENT}"),
    (" login ", "password", Grade.WORD, rf" login{_OTHER_ARGUMENTS} -p {_ARGUMENT}"),
    ("twine ", "password", Grade.WORD, rf"twine upload{_OTHER_ARGUMENTS} -p {_ARGUMENT}"),
    ("jwt.", "credential", Grade.MIXED, r"jwt\.(?:sign|verify|encode|decode)\(\w{1,40}, ?['\"]([^'\"\s\0]+)"),
    ("mongo", "password", Grade.WORD, rf"mongo(?:sh|dump|restore)?{_OTHER_ARGUMENTS} -p {_ARGUMENT}"),
    ("net user ", "password", Grade.MIXED, rf"net user \S{{1,64}} {_ARGUMENT}"),
    (" -P ", "password", Grade.WORD, rf"(?:sqlcmd|zip|mosquitto_[ps]ub){_OTHER_ARGUMENTS} -P {_ARGUMENT}"),
    (" -U ", "password", Grade.WORD, rf" -U [\w.\\/]{{1,64}}%{_ARGUMENT}"),
    ("getConnection(", "password", Grade.WORD, r"getConnection\((?:[^,()\n\0]{1,200}, ?){2}\"([^\"\s\0]+)"),
    ("sshpass ", "password", Grade.WORD, rf"sshpass -p ?{_ARGUMENT}"),
    ("redis-cli", "password", Grade.WORD, rf"redis-cli{_OTHER_ARGUMENTS} -a {_ARGUMENT}"),
    ("ldap", "password", Grade.WORD, rf"ldap[a-z]{{3,8}}{_OTHER_ARGUMENTS} -w {_ARGUMENT}"),
    ("htpasswd ", "password", Grade.WORD, rf"htpasswd -\w{{0,3}}b\w{{0,3}} \S{{1,128}} \S{{1,64}} {_ARGUMENT}"),
    ("chpasswd", "password", Grade.WORD, rf"echo ['\"]?\w{{1,32}}:({_CHAR}{{1,256}})['\"]? ?\| ?(?:sudo )?chpasswd"),
    ("-password-stdin", "password", Grade.WORD, rf"echo {_ARGUMENT} ?\|[^\n\0|]{{0,200}}-password-stdin"),
    ("SecureString", "password", Grade.WORD, rf"ConvertTo-SecureString (?:-String )?{_ARGUMENT}"),
    ("curl ", "password", Grade.WORD, r" (?:-u|--user)[ =]['\"]?[^\s\0:'\"]{1,128}+:([^\s\0'\"`\\]{3,256})"),
    ("http -a ", "password", Grade.WORD, rf"http -a [\w.@-]{{1,128}}+:{_ARGUMENT}"),
    ("IDENTIFIED ", "password", Grade.WORD, rf"IDENTIFIED (?:WITH \w+ )?BY {_ARGUMENT}"),
    ("identified by '", "password", Grade.WORD, rf"identified by {_ARGUMENT}"),
    ("uth", "password", Grade.MIXED, r"uth(?: ?= ?)?\((?:'[^'\n\0]{1,64}'|\"[^\"\n\0]{1,64}\"), ?['\"]([^'\"\s\0]+)"),
    ("Credential(", "password", Grade.MIXED, r"Credential\([^,()\n\0]{1,64}, ?\"([^\"\s\0]+)"),
    ("pass:", "password", Grade.WORD, rf"-pass(?:in|out)? pass:{_ARGUMENT}"),
    ("requirepass ", "password", Grade.MIXED, rf"requirepass {_ARGUMENT}"),
    ("secret set ", "credential", Grade.MIXED, rf"secret set{_OTHER_ARGUMENTS} (?:--body|-b|--value) {_ARGUMENT}"),
    ('="password"', "password", Grade.WORD, r" value=\"([^\"\n\0]{1,256}+)\"[^<>\0]{0,80}? (?:type|name)=\"password\""),
    ("login(", "password", Grade.MIXED, r"login\([^,()\n\0]{1,64}, ?['\"]([^'\"\s\0]+)"),
    ("hooks.slack.com", "webhook", Grade.MIXED, r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/]{20,})"),
    ("/api/webhooks/", "webhook", Grade.MIXED, r"/api/webhooks/\d{10,24}/([\w-]{30,})"),
    (":AA", "telegram-token", Grade.MIXED, r":(?<=\d{8}:)(AA[\w-]{30,})"),
]  # fmt: skip

_CELL = r"(?:[\w\"'*`#()/-]|(?<! ) (?! )){0,40}+"
_CELL_SEPARATORS = {",": r",", ";": r";", "\t": r"\t", "|": r"\|", "\u2502": r"\u2502", " ": r" {2,}+"}
# A line of short cells that is followed by another line.
_HEADER = (
    r"[\n\0](?=[^\n\0]*+\n)(?=[^\n]*?(?i:pass|pwd|secret|token|key))"
    rf" {{0,80}}+{_CELL} *+([,;|\t\u2502]|(?<=  ))(?: *+{_CELL} *+\1){{0,200}}? *+{_CELL} *+\r?(?=\n)"
)
_DIVIDER = r"[-+=|:\u2500-\u257f \r]++(?![^\n\0])"
_INSERT = r"(?i)insert into [^\s\0(]{1,80}+ ?\(([^()\0]{1,2000}+)\)\s*+values\s*+"
_PADDING = " \t\r\n\"'`*"


def find_by_format(text: str) -> Iterator[Span]:
    for match in get_regex(_ANY_FORMAT).finditer(text):
        prefix = match[match.lastindex or 0]
        grade = grade_value(match[0][len(prefix) : MAX_GRADED_LENGTH])
        if grade is Grade.RANDOM or (prefix not in _AMBIGUOUS_PREFIXES and not _is_dummy_key(match[0], grade)):
            yield Span(*match.span(), _KINDS_BY_PREFIX[prefix], True)


def find_by_context(text: str) -> Iterator[Span]:
    for literal, kind, min_grade, pattern in _CONTEXTS:
        for match in iter_matches(pattern, text, literal) if literal in text else ():
            secret = match[group := match.lastindex or 0]
            grade = grade_value(secret[:MAX_GRADED_LENGTH]) if min_grade else Grade.RANDOM
            if grade >= min_grade and (kind != "basic-auth" or _is_basic_auth(secret)):
                yield Span(*match.span(group), kind, grade >= Grade.MIXED)


def find_in_tables(text: str) -> Iterator[Span]:
    yield from _find_in_delimited_lines(text) if "\n" in text else ()
    for insert in (*iter_matches(_INSERT, text, "INSERT INTO"), *iter_matches(_INSERT, text, "insert into")):
        names, offset = [parse_credential_name(name.strip(_PADDING)) for name in insert[1].split(",")], insert.end()
        while any(names) and (row := get_regex(r",?\s*+\(((?:'[^'\0]*+'|[^()'\0]|\(\))*+)\)").match(text, offset)):
            yield from _find_in_cells(text, names, _split_cells(text, *row.span(1), ",", "'"))
            offset = row.end()


def _is_dummy_key(key: str, grade: Grade) -> bool:
    """Return whether `key` is a dummy or an identifier: `ghp_xxxx`, `xoxb-your-token-here`, `npm_package_version`."""
    return grade < Grade.MIXED and bool(get_regex(r"(?i:xxxx|example|your)|[_-][a-z]+[_-][a-z]+$").search(key))


def _is_basic_auth(encoded: str) -> bool:
    try:
        return ":" in base64.b64decode(encoded + "==").decode()
    except ValueError:
        return False


def _find_in_delimited_lines(text: str) -> Iterator[Span]:
    offset = 0
    while header := get_regex(_HEADER).search(text, offset):
        offset, separator = header.end(), _CELL_SEPARATORS[header[1] or " "]
        cells = _split_cells(text, header.start() + 1, offset, separator, '"')
        names = [parse_credential_name(text[start:end].strip(_PADDING)) for start, end in cells]
        if not any(names) or not _is_header(text, header, separator, len(cells)):
            continue
        while line := get_regex(r"\n([^\n\0]++)").match(text, offset):
            if not get_regex(_DIVIDER).match(line[1]):
                if len(cells := _split_cells(text, *line.span(1), separator, '"')) != len(names):
                    break
                yield from _find_in_cells(text, names, cells)
            offset = line.end()


def _is_header(text: str, line: re.Match[str], separator: str, column_count: int) -> bool:
    """Distinguish a header from a line of code, and from a data row such as `| password | string |`."""
    if separator in ",;" and (line[0][1] in " \t" or line[0].rstrip()[-1] in ",;()"):
        return False
    if get_regex(_DIVIDER).match(text, line.end() + 1):
        return True
    previous = get_preceding_text(text, line.start() + 1, 401)[:-1].rpartition("\n")[2]
    previous_cells = _split_cells(previous, 0, len(previous), separator, '"')
    if len(previous_cells) == column_count and not previous.rstrip().endswith((".", ":")):
        return False
    return not any(grade_value(word) >= Grade.MIXED for word in re.split(r"[\s\0,;|]+", line[0]))


def _split_cells(text: str, start: int, end: int, separator: str, quote: str) -> list[tuple[int, int]]:
    cells = []
    for match in get_regex(rf"{quote}[^{quote}]*+{quote}|({separator})").finditer(text, start, end):
        if match[1]:
            cells.append((start, match.start()))
            start = match.end()
    return [*cells, (start, end)]


def _find_in_cells(text: str, names: list[CredentialName | None], cells: list[tuple[int, int]]) -> Iterator[Span]:
    for name, (start, end) in zip(names, cells, strict=False):
        if name and (value := text[start:end].strip(_PADDING)):
            yield from find_in_value(name, value, AssignmentContext.DATA, text.find(value, start))

"""Detect values that are assigned to a credential name in data, code, markup, command lines and natural language."""

import re
from collections.abc import Iterator
from functools import cache

from kitaru_jev.masking.credentials.names import CredentialName, build_keyword_pattern, parse_credential_name
from kitaru_jev.masking.credentials.values import MAX_GRADED_LENGTH, AssignmentContext, find_in_value, grade_value
from kitaru_jev.masking.spans import BOUNDARY, Span, get_preceding_text, get_regex

_QUOTE = r"[\"'`]"
# ASCII and the scripts that separate words with spaces. Any other character ends an unquoted value.
_VALUE_CHAR = r"[!#-&(-;=?-\[\]-_a-~\u00c0-\u024f\u0370-\u04ff]"
_UNQUOTED = rf"{_VALUE_CHAR}|\\(?![nrtu\"'/\\x0e])"
_VALUE = (
    rf"(?:[bfru@]?(?:\"\"(?=\")|''(?='))?(?P<quote>[\"'`\u201c\u2018\u300c])(?![),;+ \n\0])"
    rf"|(?P<bare>(?:(?:bearer|basic|token|bot) )?"
    rf"(?:{_VALUE_CHAR}{{3,{MAX_GRADED_LENGTH}}}+(?!\\)|(?:{_UNQUOTED}){{3,{MAX_GRADED_LENGTH}}}+)))"
)
_VALUE_KEY = r"(?:value|text|default|content)"
_SPACE, _BLANKS, _EQUALS = r"\s{0,40}+", r"[ \t]{0,40}+", "(?:=|: ?)"
_OTHER_FIELD = rf"\"?[\w-]{{1,20}}+\"?{_EQUALS}\"[^\"\n\0]{{0,40}}+\",?"
_WORDS = r"(?: [^\s\0:]{1,30}+){1,7}?"
_COPULA = r"(?: (?:is|was|ist|lautet|es|est|é|è|-|\u2014)(?: ?:)?|:)"
_SET_TO = r"(?:(?: has been| was| is)? (?:(?:re)?set|changed|updated))? to:?"
# Calls that wrap a literal secret. The argument of other calls is not one: encode("latin1"), getenv("KEY_2").
_WRAPPER_CALL = r"(?:[\w.]{0,20}?(?:secret|hash)\w{0,12}|str|string::from|new string|some|sensitive|\[\]byte)\("
_INPUT_CALL = r"\.(?:fill|type|val|value|default|(?:send|set|press|input|unwrap_or|or|tobe|toequal)\w{0,12})\("
_OPERATOR = r"(?:=>|(?<= )(?:->|<-|\u2192)|:=|===?(?= [\"'])|:-(?=\S)|[:=\uff1a\uff1d](?![:=?+]))"
# In a sentence, a value needs a quote, digit or symbol to differ from the next ordinary word.
_NON_WORD = r"(?=[\"'`\u201c\u2018\u300c]|[^\s\0]{0,64}?[\d!@#$%^&*+=?~])"
# The separators between a name and its value. The first that matches is used.
_SEPARATORS = {
    "block": r":[ \t]*[|>][+-]?[ \t]*\r?\n[ \t]+",
    # name="password" value="x", and `name: PASSWORD` above `value: x`
    "labelled": rf"[\"'\]]{{0,3}},?(?:{_SPACE}{_OTHER_FIELD}){{0,3}}?{_SPACE}{_QUOTE}?{_VALUE_KEY}{_QUOTE}?{_EQUALS}",
    "typed": r"(?:\??: ?[\w\[\]|.&' ]{2,30}?|(?: as)? string|\[\d{0,4}\]) = ?",
    "terraform": r"\" \{[^{}\0]{1,200}?\sdefault {1,20}= ",
    "snapshot": r"\*?\"(?: \[[\w=]{1,20}\]){1,4}: ",  # textbox "Password" [ref=e12]: x
    "assigned": rf"{_QUOTE}?[\]*]{{0,2}}{_BLANKS}{_OPERATOR}(?:\*\*)?{_BLANKS}"
    rf"(?:(?P<call>{_WRAPPER_CALL})(?={_QUOTE})|(?P<list>\[{_SPACE})(?={_QUOTE})|\*\*)?",
    "element": rf"(?:\"?>|</key>){_SPACE}<(?:value|string)>"
    rf"|(?: \w{{1,20}}=\"[^\"\0]{{0,200}}\")?>(?:<!\[cdata\[)?|\"\r?\n\r?\n",
    "cell": rf"[*`]{{0,2}}{_BLANKS}[|\u2502] {_BLANKS}\*{{0,2}}|</t[dh]>{_SPACE}<td>",
    # getenv("API_KEY", "x"), set_password("x"), label("Password").fill("x"), env.API_KEY || "x"
    "argument": rf"(?:[\"'\]]{{0,3}}(?:(?: ?\}})?\)?{_INPUT_CALL}"
    rf"|, ?(?:default=)?|\)? (?:\|\||\?\?|or) )|\()(?={_QUOTE})",
    "next_line": r"[:\uff1a]\*{0,2}[ \t]*(?:\r?\n){1,2}(?:```\w*\n)?[ \t]{0,40}+(?:- )?" + _NON_WORD,
    "sentence": rf"(?:(?: (?:for|to|of|on|für|pour|para|от|для){_WORDS})?(?:{_SET_TO}|{_COPULA})"
    r"\s{1,4}+(?:now )?| ?(?:は|是|为|為|는|은)[ :\uff1a\u3001]{0,2})\*{0,2}" + _NON_WORD,
    "distant": rf"[,.]?{_WORDS}(?:{_COPULA}\s{{1,4}}+| \()\*{{0,2}}" + _NON_WORD,
    # "key" and "token" are common in sentences, so a plain word counts only after "password" or "secret".
    "spaced": rf"(?=\s++(?:{_NON_WORD}|(?<=word )|(?<=secret )))(?!\spass:)[ \t]{{1,40}}+\*{{0,2}}",
}
_NEXT_ITEM = rf"{_QUOTE},\s{{0,40}}+{_QUOTE}"
_NEXT_FIELD = r"[&;,][\w.\[\]-]{1,40}+[=:]"
_LOOKBEHIND_LENGTH, _LOOKAHEAD_LENGTH = 80, MAX_GRADED_LENGTH + 40
_CODE_EXPRESSION = r"[A-Za-z_$][\w$]*(?:[.(\[<]|->|::|_[a-z_]*\d?$)|[!&*(\[][a-z]"
_CLOSING_QUOTES = {"\u201c": "\u201d", "\u2018": "\u2019", "\u300c": "\u300d"}
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_NAME_QUALIFIERS = (
    "api ", "access ", "secret ", "private ", "auth ", "license ", "api-", "refresh ", "boarding ", "unseal ",
    "recovery ",
)  # fmt: skip


def find_assignments(text: str) -> Iterator[Span]:
    lowered = text.replace("\u0130", "I").lower()  # U+0130 lowercases to two characters, which would shift offsets
    pattern, offset = _compile_assignment_pattern(text.isascii()), 0
    negative_windows: set[tuple[str, str]] = set()
    while match := pattern.search(lowered, offset):
        if text.find(BOUNDARY, offset, match.start()) >= 0:  # one string's results must not affect another's
            negative_windows.clear()
        start, offset = match.span()
        # The result for a short value depends only on this window, and logs repeat lines, so negatives are cached.
        window_end = match.end("separator") + _LOOKAHEAD_LENGTH
        window = text[max(start - _LOOKBEHIND_LENGTH, 0) : start], text[start:window_end]
        if window in negative_windows:
            continue
        if spans := _find_in_assignment(text, match):
            yield from spans
            offset = spans[-1].end
        else:
            negative_windows.add(window)


@cache
def _compile_assignment_pattern(is_ascii: bool) -> re.Pattern[str]:
    separators = "|".join(f"(?P<{name}>{separator})" for name, separator in _SEPARATORS.items())
    name_pattern = rf"(?:{build_keyword_pattern(is_ascii)})[\w-]{{0,24}}+"
    return re.compile(rf"{name_pattern}(?=(?P<separator>{separators}){_VALUE})", re.ASCII)


def _find_in_assignment(text: str, match: re.Match[str]) -> list[Span]:
    start, end = match.span()
    preceding = get_preceding_text(text, start, 40)
    name_prefix = preceding[len(preceding.rstrip(_NAME_CHARACTERS)) :]
    has_qualifier = not name_prefix and preceding[-9:].lower().endswith(_NAME_QUALIFIERS)
    name_text = (preceding.rsplit(None, 1)[-1] + " " if has_qualifier else name_prefix) + text[start:end]
    name = parse_credential_name(name_text)
    if name is None or preceding.endswith("[masked " + name_prefix):
        return []
    # In Romance languages an adjective follows its noun, so this name is not distant: "mot de passe temporaire est".
    is_distant = match["distant"] and not get_regex(r" \S+ (?:es|est|é|è)\W+").fullmatch(match["distant"])
    is_resource_name = match["spaced"] and name_text.lower() == "secret"  # secret "db-2026" created
    if is_distant or is_resource_name:
        name = name._replace(is_strong=False)
    is_data = match["assigned"] or match["labelled"] or match["typed"] or match["element"] or match["cell"]
    is_option = name_text.startswith("-") and not is_data
    if not match["quote"]:
        return _find_in_unquoted_value(text, match, name, name_text, is_option)
    is_plain_data = is_data and not match["call"] and "==" not in match["separator"]
    is_literal = is_plain_data or is_option or (match["spaced"] and name_text.isupper())
    context = AssignmentContext.DATA if is_literal else AssignmentContext.INDIRECT
    return list(_find_in_quoted_values(text, match, name, context))


def _find_in_quoted_values(
    text: str, match: re.Match[str], name: CredentialName, context: AssignmentContext
) -> Iterator[Span]:
    """Search the quoted value of `match` and, in a list, each following item until one is not a secret."""
    start = match.end("quote")
    while True:
        end = _find_closing_quote(text, start)
        yield from (spans := find_in_value(name, text[start:end], context, start))
        if not (match["list"] and spans and (next_item := get_regex(_NEXT_ITEM).match(text, end))):
            return
        start = next_item.end()


def _find_in_unquoted_value(
    text: str, match: re.Match[str], name: CredentialName, name_text: str, is_option: bool
) -> list[Span]:
    start, end = match.span("bare")
    if "ookie" in name_text and name.is_header and ":" in (match["assigned"] or ""):
        end = _get_match_end(r"(?:[^\r\n\0\"'\\:]++|(?<!ookie):)*+", text, start)
    elif end - start >= MAX_GRADED_LENGTH and not get_regex(_NEXT_FIELD).search(text, start, end):
        if not find_in_value(name, text[start:end], AssignmentContext.CODE):
            return []
        end = _get_match_end(rf"(?:(?!{_NEXT_FIELD})(?:{_UNQUOTED}))*+", text, end)
    value = _trim_value(text[start:end], is_header=name.is_header)
    is_data, value_end = is_option or match["block"], start + len(value)
    context = AssignmentContext.DATA if is_data else _classify_assignment(text, match, value_end, name_text)
    spans = find_in_value(name, value, context, start) if context else []
    return [_extend_over_block(text, span) for span in spans] if match["block"] else spans


def _get_match_end(pattern: str, text: str, offset: int) -> int:
    match = get_regex(pattern).match(text, offset)
    return match.end() if match else offset


def _find_closing_quote(text: str, start: int) -> int:
    """Return the end of the quoted value at `start`. Without an unescaped closing quote, it ends at the first space."""
    quote = _CLOSING_QUOTES.get(text[start - 1], text[start - 1])
    pattern = rf"(?:[^{text[start - 1]}{quote}\\\n\0]++|\\[^\n\0])*+(?={quote})"
    match = get_regex(pattern).match(text, start, start + 20_000)
    return match.end() if match else _get_match_end(rf"(?:{_UNQUOTED}){{0,4096}}+", text, start)


def _trim_value(value: str, is_header: bool) -> str:
    """Remove the next field of a query string or call from `value`, and the enclosing syntax's punctuation."""
    if value.isalnum():
        return value
    if not is_header and (field := get_regex(rf"{_NEXT_FIELD}|\]\]$").search(value)):
        value = value[: field.start()]
    if (statement := get_regex(r"([a-z]{3,9})[;,]").match(value)) and not grade_value(statement[1]):  # `null;let`
        return statement[1]
    if destructured := get_regex(r"([\w$]{1,20})\}[=)]").match(value):  # `{secret:a}=b`
        return destructured[1]
    while True:
        value = value.rstrip(".,;:&*|")
        opening = {")": "(", "]": "[", "}": "{"}.get(value[-1:])
        if not opening or value.count(opening) >= value.count(value[-1]):
            return value
        value = value[:-1]


def _classify_assignment(text: str, match: re.Match[str], end: int, name_text: str) -> AssignmentContext | None:
    """Classify the assignment of an unquoted value, which in code is a variable. None means no assignment."""
    separator = match["assigned"]
    if not separator:
        is_closed = (match["element"] or match["cell"]) and get_regex(r"[* ]*+[|\u2502<\]\r\n]").match(text, end)
        line = get_preceding_text(text, match.start(), _LOOKBEHIND_LENGTH).rpartition("\n")[2]
        is_union_type = match["cell"] and (":" in line or " = " in line)
        if match["typed"] or is_union_type or (match["labelled"] or "").endswith("default="):
            return AssignmentContext.CODE
        if is_closed or match["labelled"]:
            return AssignmentContext.DATA
        return None if match["element"] else AssignmentContext.INDIRECT
    if get_regex(r"[,)]|;?\s*+[)}]").match(text, end) and not name_text.isupper():
        return AssignmentContext.CODE
    value = text[match.start("bare") : end]
    is_code = not value.isalnum() and get_regex(_CODE_EXPRESSION).match(value)
    is_attribute = text.endswith(("self.", "this."), 0, match.end() - len(name_text))
    if is_code or is_attribute or (value.isalpha() and not value.islower() and separator != "="):
        return AssignmentContext.CODE
    if separator == "=":
        return AssignmentContext.DATA
    is_line_end = get_regex(r"[ \t]*+(?:[\r\n\0\"'#]|\\[nr]|$)").match(text, end)
    return AssignmentContext.DATA if is_line_end and "=" not in separator else AssignmentContext.INDIRECT


def _extend_over_block(text: str, span: Span) -> Span:
    """Extend `span` over the following lines of a YAML block scalar that are indented at least as far as the first."""
    indent = span.start - text.rfind("\n", max(span.start - 200, 0), span.start) - 1
    pattern = rf"[^\r\n\0]*+(?:\r?\n[ \t]{{{min(indent, 200)}}}[^\r\n\0]++)*+"
    return span._replace(end=_get_match_end(pattern, text, span.end))

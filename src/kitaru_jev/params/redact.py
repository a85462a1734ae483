"""Parse the `redact` param, whose entries are preset names or regular expressions."""

import re
from collections.abc import Sequence

REDACT_PRESETS = "email", "phone", "card", "iban", "ip"
# Treated as a regular expression, a variant of a preset's name would mask only that word and send the data.
_PRESET_ALIASES = {
    "email": r"e?mail(?:address(?:es)?|s)?",
    "phone": r"(?:tele)?phone(?:numbers?|s)?",
    "card": r"(?:credit|payment)?card(?:numbers?|s)?",
    "iban": r"ibans?",
    "ip": r"ip(?:address(?:es)?|s)?",
}
# Kinds of personal data that have no detectable format.
_UNSUPPORTED_PRESET = (
    r"(?:full|first|last|sur|user|person|customer)?names?|(?:street|postal|home|mailing)?address(?:es)?|persons?|people"
    r"|locations?|ssns?|socialsecurity(?:numbers?)?|dob|dateofbirth|birth(?:date|day)s?|passports?(?:numbers?)?"
    r"|(?:zip|post|postal)codes?|zip"
)


def parse_redact(redact: bool | Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `redact` into presets, which always include `card`, and regular expressions."""
    entries = () if isinstance(redact, bool) else redact
    presets = {"card", *(preset for entry in entries for preset in _resolve_presets(entry))}
    patterns = [entry for entry in entries if not _resolve_presets(entry)]
    return [preset for preset in REDACT_PRESETS if preset in presets], patterns


def merge_redact(settings: Sequence[bool | list[str]]) -> bool | list[str]:
    """Return the `redact` value that masks everything that any of `settings` masks."""
    entries = [entry for redact in settings if isinstance(redact, list) for entry in redact]
    return list(dict.fromkeys(entries)) or any(redact is not False for redact in settings)


def is_unsupported_preset(entry: str) -> bool:
    return bool(re.fullmatch(_UNSUPPORTED_PRESET, _normalize_entry(entry)))


def _resolve_presets(entry: str) -> Sequence[str]:
    name = _normalize_entry(entry)
    if name in ("personal", "personaldata", "pii"):
        return REDACT_PRESETS
    return [preset for preset, pattern in _PRESET_ALIASES.items() if re.fullmatch(pattern, name)]


def _normalize_entry(entry: str) -> str:
    return re.sub(r"[ _-]", "", entry.lower())

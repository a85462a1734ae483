"""Detect personal data that has a fixed format. Names and street addresses have none, so they are not detected."""

import ipaddress
from collections.abc import Iterator
from functools import lru_cache

lazy import phonenumbers
lazy from stdnum import iban, luhn

from kitaru_jev.masking.spans import Detector, Span, get_preceding_text, get_regex

_CARD = r"[2-6](?<![\w.-].)(?:\d{12,18}|\d{3}([ -])\d{4}\1\d{4}\1\d{4}|\d{3}([ -])\d{6}\2\d{4,5})(?![\w]|[.-]\d)"
# Visa, Mastercard, American Express, Discover, JCB, UnionPay, Diners Club
_ISSUED_CARD = (
    r"4\d{15}|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}|3[47]\d{13}"
    r"|(?:6011|64[4-9]\d|65\d\d|352[89]|35[3-8]\d|62\d\d)\d{12}|3(?:0[0-5]|[689]\d)\d{11}"
)
_IDENTIFIER_LABEL = (
    r"(?i)(?=[a-z_])(?:order|invoice|tracking|ticket|booking|ref(?:erence)?|serial|sku|isbn|imei|transaction"
    r"|seed|rng|(?:\b|_)id)s?"
    r"[ _-]?(?:number|no|nr|id)?(?: is)?\W{0,5}$"
)
_PHONE_LABEL = (
    r"(?i)(?:phone|mobil|\bt[eé]l(?:\b|[eé]f)|\bcell|celular|móvil|\bfax|(?<!tool.)\bcall(?!_)|\bring|whatsapp|\bsms"
    r"|电话|電話|手机|携帯|전화|[Тт]елефон)[\w ]{0,16}\W{0,5}$"
)
_PHONE = r"(?<![\w.+/#$-])(?:\+ ?|\()?\d(?:[ .()-]{0,2}\d){6,16}(?![\w]|[.,:/-]\d)"
# A trunk prefix, an area code, and nine to twelve digits in all. 09.30-10.45 is a time.
_NATIONAL_PHONE = r"(?=(?:\D*\d){9,12}$)(?:\(?0[1-9]\d{0,3}\)?(?:[ -]\d{2,8}){1,4}|0[1-9](?:\.\d\d){4})"
# The regions in which a number without a country code is validated.
_PHONE_REGIONS = "US", "GB", "DE", "FR", "IN", "AU", "JP", "NL", "ES", "IT", "BR", "CN", "KR"
_DATE_OR_DECIMAL = r"\d{4}([.-])\d\d\1\d\d.*|\d\d?([.-])\d\d?\2\d{4}.*|[+\d]+\.\d+|\d+(?:\.\d{1,3}){3}"
_EMAIL_DOMAIN = r"@(?<=[^\s\0]@)(?:[A-Za-z\d\u00c0-\u024f-]{1,63}\.){1,8}([A-Za-z]{2,24})(?![\w-])"
_IBAN = r"(?<![A-Za-z\d])(?i:[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?)(?!\w)"
_IP = r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}|(?<!:)[\dA-Fa-f]{1,4}(?::[\dA-Fa-f]{0,4}){2,7}(?<!:))(?!\w|\.\d)"
_VERSION_LABEL = r"(?i:version|release|build|\bv|==)\W{0,4}$|\b[A-Z][A-Za-z]+/$"
_MAX_LABEL_LENGTH = 40


def normalize_personal_data(kind: str, text: str) -> str:
    """Return the canonical form of `text`, which is the same for every format of one value."""
    if kind == "phone":
        return _parse_phone(text, True) or _extract_digits(text)
    return _extract_digits(text) if kind == "card" else text.replace(" ", "").lower()


def find_cards(text: str) -> Iterator[Span]:
    for match in get_regex(_CARD).finditer(text):
        if _is_card(match[0]) and (
            not _is_preceded_by(_IDENTIFIER_LABEL, text, match.start())
            or _is_preceded_by(r"(?i)card", text, match.start())
        ):
            yield Span(*match.span(), "card")


def find_emails(text: str) -> Iterator[Span]:
    for match in get_regex(_EMAIL_DOMAIN).finditer(text):
        prefix = get_preceding_text(text, match.start(), 64)
        local_part = get_regex(r"[\w.+'\u00c0-\u024f-]*+").match(prefix[::-1])
        start = match.start() - len(local_part[0].rstrip(".'+-") if local_part else "")
        is_filename = match[1].lower() in ("png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css")
        is_escaped = text[start - 1 : start] in ("\\", "%") and get_regex(r"[nrtu]|[\dA-F]{2}").match(text, start)
        if start < match.start() and not (is_filename or is_escaped or text.startswith("git@", start)):
            yield Span(start, match.end(), "email")


def find_phones(text: str) -> Iterator[Span]:
    for match in get_regex(_PHONE).finditer(text):
        start, number = match.start(), match[0]
        is_labelled = _is_preceded_by(_PHONE_LABEL, text, start)
        is_ambiguous = number[0] != "+" and not is_labelled
        if is_ambiguous and (number.isdigit() or _is_preceded_by(_IDENTIFIER_LABEL, text, start)):
            continue
        # The match may include unrelated digits after a space.
        while number and not _parse_phone(number, is_labelled):
            number = number.rpartition(" ")[0] if number[0] == "+" else ""
        if number:
            yield Span(start, start + len(number), "phone", is_high_confidence=True)


def find_ibans(text: str) -> Iterator[Span]:
    for match in get_regex(_IBAN).finditer(text):
        number = match[0]
        while number and not _is_iban(number):  # the match may include a short word that follows
            number = number.rpartition(" ")[0]
        if number:
            yield Span(match.start(), match.start() + len(number), "iban")


def find_ips(text: str) -> Iterator[Span]:
    for match in get_regex(_IP).finditer(text):
        if _is_ip(match[0]) and not _is_preceded_by(_VERSION_LABEL, text, match.start()):
            yield Span(*match.span(), "ip")


@lru_cache(maxsize=1024)
def _is_card(number: str) -> bool:
    return bool(get_regex(_ISSUED_CARD).fullmatch(digits := _extract_digits(number)) and luhn.is_valid(digits))


@lru_cache(maxsize=1024)
def _parse_phone(number: str, is_labelled: bool) -> str | None:
    """Return `number` in E.164 format, or None if it is not a phone number."""
    if get_regex(_DATE_OR_DECIMAL).fullmatch(number):
        return None
    is_american = get_regex(r"(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}").fullmatch(number)
    is_unambiguous = is_labelled or is_american or number[0] == "+"
    if not (is_unambiguous or get_regex(_NATIONAL_PHONE).fullmatch(number)):
        return None
    for validate in (phonenumbers.is_valid_number, phonenumbers.is_possible_number)[: 2 if is_unambiguous else 1]:
        for region in _PHONE_REGIONS[: 1 if is_american or number[0] == "+" else None]:
            try:
                parsed = phonenumbers.parse(number, region)
            except phonenumbers.NumberParseException:
                continue
            if validate(parsed):
                return phonenumbers.format_number(parsed, phonenumbers.PhoneNumberFormat.E164)
    return None


@lru_cache(maxsize=1024)
def _is_iban(number: str) -> bool:
    return len(number) >= 15 and bool(iban.is_valid(number, check_country=False))


@lru_cache(maxsize=1024)
def _is_ip(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    is_plausible = address.version == 4 or address.is_global or text[:2] in ("fd", "fe", "20")
    return is_plausible and not (address.is_loopback or address.is_unspecified)


def _is_preceded_by(pattern: str, text: str, offset: int) -> bool:
    return bool(get_regex(pattern).search(get_preceding_text(text, offset, _MAX_LABEL_LENGTH)))


def _extract_digits(text: str) -> str:
    return get_regex(r"\D").sub("", text)


PRESET_DETECTORS: dict[str, Detector] = {
    "email": find_emails,
    "phone": find_phones,
    "card": find_cards,
    "iban": find_ibans,
    "ip": find_ips,
}

"""Recognise the names of credentials: keys, variables, options, headers and labels."""

from functools import lru_cache
from typing import NamedTuple

from kitaru_jev.masking.spans import get_regex, parse_word_set

# Lowercase translations of "password", and of "key" or "token", in the most common software locales.
_PASSWORD_WORDS = parse_word_set("""
    password passwd passphrase passcode passwort kennwort wachtwoord senha contrasena mot_de_passe
    motdepasse parola haslo contraseña hasło lösenord şifre şifreniz heslo salasana пароль 密码 密碼 口令
    パスワード 暗証番号 비밀번호 mật_khẩu kata_sandi पासवर्ड كلمة_المرور
""")
_KEY_WORDS = parse_word_set("""
    密钥 密鑰 秘钥 令牌 トークン apiキー シークレット 토큰 токен schlüssel clave chave clé
""")
_ENGLISH_WORDS = parse_word_set("sessionid appid pass pw secret token key auth credential cookie jwt sig pin psk")
_CREDENTIAL_WORDS = frozenset((*_PASSWORD_WORDS, *_KEY_WORDS, *_ENGLISH_WORDS, "apikey", "authorization", "pwd"))
_KEY_TYPES = "api|access|secret|private|auth|client|signing|encryption|master|license|account|subscription|app"
_KEY_QUALIFIERS = (
    "openai|anthropic|gemini|google|azure|aws|stripe"
    "|hmac|aes|jwt|session|recovery|unseal|service|admin|consumer|application"
)
_TOKEN_TYPES = "api|access|secret|refresh|auth|id|bearer|session|security|bot|private|oauth|csrf|personal"

_STRONG_NAME = rf"(?:(?:{'|'.join(_PASSWORD_WORDS)})(?:_confirm|_confirmation|_again|_repeat)?|(?:store|key)pass"
_STRONG_NAME += rf"|secret|secret_?(?:string|value)|(?:^|_)(?:(?:{_KEY_TYPES})_?key"
_STRONG_NAME += (
    rf"|(?:{_TOKEN_TYPES})_?token|psk|(?:db|smtp|user|admin|root|ssh|ftp|mail|sql|become)_?(?:pass|pwd))|apikey)s?"
)
_WEAK_NAME = r"(?:^|_)(?:token|auth|jwt|pwd?|sig|j?sessionid|appid|credentials?|authorization|cookies?)$"
_WEAK_NAME += rf"|^pass$|{_STRONG_NAME}_|(?:{_KEY_QUALIFIERS})_key$|(?:{'|'.join(_KEY_WORDS)})$"
_NON_CREDENTIAL_NAME = (
    r"(?:page|next|prev|previous|cursor|continuation|pagination|sync|idempotency|eos|bos|pad|unk|stop|per|first)_token$"
    r"|(?:public|publishable|primary|foreign|cache|sort|partition|idempotency|object|issue|project)_key(?:_token)?$"
    r"|(?:boarding|bus|day|season|guest|first|second)_pass$|prior_auth"
    r"|_(?:id|name|user|username|login|email|host|url|uri|link|path|file|arn|type|at|date|code|number|status|version"
    r"|env|var|field|label|header|prefix|length|pattern|policy|hint|error|ref|algorithm)s?$"
)
# A name with one of these prefixes is an action or a check, whose value is usually a status.
_ACTION_PREFIX = (
    r"(?:is|has|uses?|needs?|requires?|show|forgot|reset|change|update|test|check|verify|validate|rotate|send"
    r"|get|fetch|list|create|delete|revoke|existing)_"
)
_WORD_BOUNDARY = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\s\u00a0\u3000!-/:-@\[-`{-~]+"


class CredentialName(NamedTuple):
    """If `is_strong`, even a dictionary word may be the secret. A weak name, such as `token`, has other meanings."""

    kind: str
    is_strong: bool
    is_header: bool = False


def build_keyword_pattern(is_ascii: bool) -> str:
    """Return an alternation of lowercase keywords, at least one of which occurs in every credential name."""
    words = {*_ENGLISH_WORDS, *(word for word in (*_PASSWORD_WORDS, *_KEY_WORDS) if not word.startswith("pass"))}
    return "|".join(sorted(word.replace("_", "[ _-]") for word in words if word.isascii() or not is_ascii))


@lru_cache(maxsize=8192)
def parse_credential_name(name: str) -> CredentialName | None:
    words = get_regex(_WORD_BOUNDARY).sub("_", name[-64:])
    return _classify_name(words.lower().strip("_").rstrip("0123456789_"), name.isupper() and name.isascii())


def is_credential_word(word: str) -> bool:
    return word in _CREDENTIAL_WORDS or word.removesuffix("s") in _CREDENTIAL_WORDS


@lru_cache(maxsize=8192)
def _classify_name(words: str, is_variable: bool) -> CredentialName | None:
    """`words` is the name in snake case. `is_variable` means that it was uppercase, like an environment variable."""
    if get_regex(_NON_CREDENTIAL_NAME).search(words):
        return None
    is_password = get_regex(r"pass|pw|pin$|" + "|".join(_PASSWORD_WORDS)).search(words)
    kind = "password" if is_password else "token" if "token" in words else "credential"
    is_secret_variable = is_variable and words.endswith(("_token", "_pass", "_pwd"))
    if is_secret_variable or get_regex(_STRONG_NAME + r"$|^(?:card_|atm_)?pin$").search(words):
        return CredentialName("pin" if words.endswith("pin") else kind, not get_regex(_ACTION_PREFIX).match(words))
    if get_regex(_WEAK_NAME).search(words) or (is_variable and words.endswith("_key")):
        return CredentialName(kind, False, is_header=words.endswith(("authorization", "cookie")))
    return None

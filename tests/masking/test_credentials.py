"""Credential formats and names. The secrets are generated at run time, so that secret scanners do not flag them."""

import base64
import json
import random
import string

import pytest
from support import build_state_for, make_system_message, make_user_message

from kitaru_jev.masking import Masked, mask
from kitaru_jev.testing import make_session

RNG = random.Random(0)


def make_random_string(length, alphabet=string.ascii_letters + string.digits):
    return "".join(RNG.choices(alphabet, k=length))


def make_hex_string(length):
    return make_random_string(length, "0123456789abcdef")


PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\n" + "\n".join(make_random_string(64) for _ in range(6))
KEYS = {
    "openai": "sk-" + make_random_string(48),
    "openai-project": "sk-proj-" + make_random_string(40) + "_" + make_random_string(200),
    "anthropic": "sk-ant-api03-" + make_random_string(90),
    "openrouter": "sk-or-v1-" + make_hex_string(64),
    "langfuse": "sk-lf-1b2c3d4e-" + make_hex_string(4) + "-" + make_hex_string(12),
    "stripe": "sk_live_" + make_random_string(24),
    "stripe-webhook": "whsec_" + make_random_string(32),
    "aws": "AKIA" + make_random_string(16, string.ascii_uppercase),
    "github": "ghp_" + make_random_string(36),
    "github-fine-grained": "github_pat_" + make_random_string(22) + "_" + make_random_string(59),
    "gitlab": "glpat-" + make_random_string(20),
    "slack": "xoxb-1234567890-" + make_random_string(24),
    "google": "AIza" + make_random_string(35),
    "google-oauth": "ya29." + make_random_string(80),
    "huggingface": "hf_" + make_random_string(34),
    "npm": "npm_" + make_random_string(36),
    "python-index": "pypi-Ag" + make_random_string(80),
    "sendgrid": "SG." + make_random_string(22) + "." + make_random_string(43),
    "twilio": "SK" + make_hex_string(32),
    "shopify": "shpat_" + make_hex_string(32),
    "digitalocean": "dop_v1_" + make_hex_string(64),
    "databricks": "dapi" + make_hex_string(32),
    "groq": "gsk_" + make_random_string(52),
    "vault": "hvs." + make_random_string(40),
    "kitaru": "KITKEY_" + make_random_string(60),
    "jwt": "eyJ" + make_random_string(30) + ".eyJ" + make_random_string(300) + "." + make_random_string(43),
    "private-key": PEM + "\n-----END RSA PRIVATE KEY-----",
    "private-key-truncated": PEM,
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_vendor_key_is_masked_in_values_object_keys_and_json_strings(key):
    escaped = json.dumps(json.dumps({"note": f"line\n{key}"}))
    nodes = [
        {"inputs": [make_system_message(f"Use {key} here."), make_user_message(f"Mine is {key}.")], "outputs": key},
        {"tool_name": "log", "inputs": {key: [key]}, "outputs": escaped, "error": f"({key})"},
    ]
    for view in ("full", "conversation"):
        state = build_state_for(make_session(f"Mine is {key}.", f"It is {key}, then.", nodes), state=view)
        assert [segment for segment in (key[-12:], key[10:24]) if segment in json.dumps(state.fields)] == []
        [placeholder] = state.masked_credentials
        assert state.fields["final_answer"] == f"It is {placeholder}, then."


@pytest.mark.parametrize(
    "template",
    [
        "Authorization: Bearer @",
        "authorization: Token @",
        "Proxy-Authorization: Basic @",
        "send bearer @ with it",
        "curl -H 'X-Api-Key: @' host",
        "curl -u admin:@ host",
        "Cookie: @\nAccept: text",
        "postgres://app:@@db/shop",
        "redis://:@@cache:6379",
        r"postgres:\/\/app:@@db",
        "https://host/path?page=2&access_token=@&x=1",
        "https://host/blob?sv=1&sig=@",
        "Server=db;Password=@;Port=1",
        "export AWS_SECRET_ACCESS_KEY=@",
        "DB_PASS=@\nDB_HOST=db",
        "STRIPE_KEY=@",
        "mysql --password @ shop",
        "password: @\nuser: app",
        "**Password:** @",
        "My password is @.",
        "Your API key is: @",
        "<password>@</password>",
        "Client(api_key='@')",
        "Client(api_key=SecretStr('@'))",
        'os.environ["API_KEY"] = "@"',
        'api_key: str = "@"',
        "CREATE USER app WITH PASSWORD '@'",
        "ENV API_KEY @",
        "mysql -u app -p@ shop",
        "SECRET_KEY_BASE=@",
        "OPENAI_API_KEY_PROD=@",
        "- name: DB_PASSWORD\n  value: @",
        json.dumps({"Name": "DB_PASSWORD", "Value": "@"}, indent=2),
        "Your temporary password has been reset to: @",
        "The password for admin is @, for now.",
        "Password:\n@",
        "https://host/maps?key=@",
        "https://@@host/repo.git",
        "{'clientSecret': '@', 'n': 1}",
        '{"api_keys": ["@", "@"]}',
        '{"name": "DB_PASSWORD", "value": "@"}',
        '[["x-api-key", "@"]]',
        json.dumps(json.dumps({"password": "@", "n": 1})),
        json.dumps(json.dumps(json.dumps({"token": "@"}, indent=2))),
    ],
)
def test_only_the_secret_is_replaced_in_the_state(template):
    def fill_template(value):
        return template.replace("@@", "\0").replace("@", value).replace("\0", value + "@")

    state = build_state_for(make_session("Hi", fill_template("t9Xk2mQv7Lp0w4Rz8Nc1")))
    assert state.fields["final_answer"] == fill_template(state.masked_credentials[0])


@pytest.mark.parametrize(
    "value",
    [
        {"password": "correct horse battery"},
        {"password": 4815162342},
        {"passwd": "abc"},
        {"X-API-Key": "opensesame"},
        {"refreshToken": "opensesame"},
        {"secrets": ["opensesame"]},
        {"secret": {"value": "opensesame"}},
        {"name": "API_KEY", "value": "opensesame"},
        ["Authorization", "t9Xk2mQv7Lp0"],
        json.dumps({"password": 'quote"back\\slash'}),
        "password=swordfish",
        "DB_PASSWORD=p@ss(w0rd)!fish",
        "password=$ecretfish",
        "password: Xk9&mP2;fish",
        "Basic " + base64.b64encode(b"app:abc").decode() + " ",
        {"api_keys": {"prod": "t9Xk2mQv7Lp0"}},
        {"cookies": [{"name": "session", "value": "t9Xk2mQv7Lp0"}]},
        {"SecretString": "t9Xk2mQv7Lp0"},
        {"Name": "DB_PASSWORD", "Value": "opensesame"},
        "https://app:p@ss@host/",
    ],
    ids=str,
)
def test_value_with_a_credential_name_is_masked(value):
    masked, [_], *_ = mask(value)
    assert [
        word for word in ("horse", "4815", "abc", "sesame", "t9X", "slash", "fish", "ss@") if word in str(masked)
    ] == []
    assert mask(masked) == Masked(masked)


@pytest.mark.parametrize(
    "value",
    [
        "0b6f1c9e-5d2a-4c1b-9e77-3f0a8d6b2c41",
        "Order ORD-2026-0048213 ships with 1Z999AA10123456784",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "sha256:" + make_hex_string(64),
        "Send a password reset link.",
        "Reset your password: click the link in the email.",
        "Your password is incorrect.",
        "The password is case-sensitive.",
        "The token is expired.",
        "Basic economy has basic understanding of Basic Authentication.",
        "The bearer of this voucher, or a Bearer token, is admitted.",
        "task-management-for-large-teams and sk-learn-pipeline-tutorial-2024",
        "ASIAPACIFIC and SKU-1234567890",
        "https://shop.example:8443/orders?token_count=5&mail=a@b.example",
        "ssh://git@host:22/repo",
        "api_key = os.environ['API_KEY']",
        "login(password=password, token=get_token())",
        "password: ${DB_PASSWORD}",
        "max_tokens: 500",
        "Basic Economy/Standard fares, and Basic TypeScript/JavaScript",
        "Use the --api-key option. Send Bearer YOUR_API_KEY.",
        "ISSUE_KEY=PROJ-1234\nPassword: Updated",
        "A password reset link was sent to mia_li_3668 for order R2D2C3PO.",
        {"errors": {"password": ["This field is required."]}, "boarding_pass": "BP-123456"},
        {"api_key_id": "k1a2b3c4", "password_changed": "2026-01-05T09:00:00Z", "secret_name": "prod/db1"},
        {"credentials": {"username": "mia_li_3668", "host": "db1.example"}},
        "-----BEGIN PUBLIC KEY-----",
        "call_dQIm655QmcK7JTPSo2IwEuCu",
        {"max_tokens": 500, "total_tokens": 1204, "token_count": "31", "tokens": ["a", "b"]},
        {"next_page_token": "CiAKGjBpNDd2", "idempotency_key": "a81f-77b2", "key": "PROJ-1234", "sort_key": "a1b2c3"},
        {"token": "Hello", "logprob": -0.1},
        {"has_password": True, "password_reset": "sent", "password": None, "api_key": ""},
        {"authorization": "approved", "prior_authorization": "PA-20391", "cookie": "chocolate chip"},
        {"pwd": "/home/app", "auth": "oauth", "author": "a1b2c3d4", "secretary": "Desk 12"},
        {"required": ["password", "email"], "properties": {"password": {"type": "string"}}},
        '{"required": ["password", "email"]}',
    ],
    ids=str,
)
def test_values_that_resemble_credentials_are_not_masked(value):
    assert mask(value) == Masked(value)

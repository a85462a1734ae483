"""Contexts that identify a secret, and similar text that has none. In a template, @ is the secret."""

import json
import random
import re
import string
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kitaru_jev.masking import Masked, mask

TEXT_TEMPLATES = [
    "machine api.example.com login clerk password @",
    "password = @",
    'password = "@"',
    "set PASSWORD=@",
    '$env:API_KEY = "@"',
    "$password = '@';",
    "const apiKey = `@`;",
    'val password: String = "@"',
    'var password string = "@"',
    'password := "@"',
    ':password => "@"',
    "password: !secret @",
    "password: '@'  # prod",
    "- DB_PASSWORD=@",
    "spring.datasource.password=@",
    "-Ddb.password=@",
    "--password=@",
    "--api-key @",
    "--token @",
    "mysql -uroot -p'@'",
    "PGPASSWORD=@ psql -h db",
    "sshpass -p @ ssh host",
    "redis-cli -h x -a @",
    "az login -u a -p @",
    "aws configure set aws_secret_access_key @",
    "gh secret set FOO --body @",
    "echo @ | docker login --password-stdin",
    "openssl enc -k x -pass pass:@",
    "requirepass @",
    'conn.setPassword("@");',
    'new NetworkCredential("clerk", "@")',
    'HTTPBasicAuth("clerk", "@")',
    'auth=("clerk", "@")',
    "define('DB_PASSWORD', '@');",
    'page.fill("#password", "@")',
    "page.getByLabel('Password').fill('@')",
    '<input type="password" name="pw" value="@">',
    '<input value="@" type="password">',
    '<property name="password"><value>@</value></property>',
    "<key>Password</key><string>@</string>",
    "<td>Password</td><td>@</td>",
    "Contraseña: @",
    "Mot de passe : @",
    "Senha: @",
    "Пароль: @",
    "密码是@",
    "パスワードは@です",
    "비밀번호: @",
    "Das Passwort lautet @.",
    "Tu contraseña es @",
    "Your one-time password is `@`.",
    "Here is the API key: @",
    "Use the token @ to log in",
    "Login with clerk / password @",
    'I set the password to "@".',
    "username=clerk&password=@&next=/",
    "username%3Dclerk%26password%3D@%26x%3D1",
    "user\tpassword\nclerk\t@",
    "| user | password |\n|---|---|\n| clerk | @ |",
    " user | password\n------+-------\n clerk  | @\n(1 row)",
    "user;api_key;role\nclerk;@;admin",
    "USER   PASSWORD\nclerk    @",
    "Set-Cookie: session=@; Path=/; HttpOnly",
    "X-Auth-Token: @",
    "Authorization: Basic @",
    "client_secret=@",
    "//registry.example/:_authToken=@",
    "password => @",
    "password -> @",
    "[db]\npwd = @",
    '"password" : "@"',
    "password:@",
    'password="""@"""',
    "password: >-\n  @",
    "api_key:\n  @",
    "DB_PASSWORD=${DB_PASSWORD:-@}",
    'process.env.API_KEY || "@"',
    "ALTER USER a PASSWORD '@';",
    "INSERT INTO users (name, password) VALUES ('clerk', '@');",
    "jdbc:mysql://h/db?user=a&password=@",
    "mongodb+srv://u:@@cluster0.x.net/db",
    'Content-Disposition: form-data; name="password"\r\n\r\n@\r\n',
    "Enter password: @",
    "Password for clerk: @",
    'secret_key: "@"',
    "token=@",
    "wifi psk=@",
    "kubectl create secret generic x --from-literal=password=@",
    "Bearer @",
    "pw: @",
    "Schlüssel: @",
    "db:5432:shop:clerk:@",
    "jdbc:oracle:thin:clerk/@@db:1521/shop",
    "clerk:@@tcp(db:3306)/shop",
    '- textbox "Password" [ref=e12]: @',
    "getByRole('textbox', { name: 'Password' }).fill('@')",
    'Typed "@" into the password field',
    "Use `@` as the API key.",
    "Your password has been reset. The new one is @.",
    "The API key you gave me (@) is refused",
    "credentials: clerk / @",
    'variable "db_password" {\n  type = string\n  default = "@"\n}',
    'let api_key: &str = "@";',
    'char password[] = "@";',
    'password <- "@"',
    'assert user.password == "@"',
    'getConnection(url, "clerk", "@")',
    '<wsse:Password Type="PasswordText">@</wsse:Password>',
    "keytool -list -storepass @ -keystore a.jks",
    "unzip -P @ a.zip",
    "Key        Value\n---        -----\npassword   @\nusername   clerk",
    "Cookie: theme=dark blue; session=@",
    "/reset?token=@&lang=" + "en" * 200,
]
DATA_TEMPLATES = [
    {"headers": [{"name": "X-Api-Key", "value": "@"}]},
    {"env": ["A=1", "DB_PASS=@"]},
    {"columns": ["user", "password"], "rows": [["clerk", "@"]]},
    [["user", "password"], ["clerk", "@"]],
    {"element": "Password textbox", "ref": "e1", "text": "@"},
    {"selector": "input[type=password]", "value": "@"},
    {"selector": "input[name='pwd']", "text": "@"},
    {"args": ["docker", "login", "-u", "a", "-p", "@"]},
    {"args": ["mysql", "-p@"]},
    {"密码": "@"},
    {"contraseña": "@"},
    {"auth": ["clerk", "@"]},
    {"auth": {"user": "a", "pass": "@"}},
    {"label": "Enter your password", "value": "@"},
    {"question": "What is your password?", "answer": "@"},
    {"new_password": "@"},
    {"otp_secret": "@"},
    {"sessionid": "@"},
    {"connection_string": "Server=x;Pwd=@;"},
    {"form": {"user[password]": "@"}},
    {"reset_token": "@"},
    {"openai_key": "@"},
    {"path": "db.password", "new": "@"},
]
NON_SECRETS = [
    "password: str",
    "password: Optional[str] = None",
    'password = getpass.getpass("Password: ")',
    'password = input("Enter password: ")',
    'token = os.environ.get("GITHUB_TOKEN")',
    "self.password = password",
    "this.apiKey = options.apiKey;",
    "if (password === confirmPassword) {",
    "password: z.string().min(8),",
    "password: req.body.password,",
    "password varchar(255) NOT NULL,",
    "password TEXT NOT NULL",
    "Password: ********",
    "password: <your password>",
    'api_key: "{{ secrets.API_KEY }}"',
    "token: ${{ secrets.GITHUB_TOKEN }}",
    "OPENAI_API_KEY=sk-your-key-here",
    "OPENAI_API_KEY=",
    "API_KEY=changeme",
    "Password: must be at least 8 characters",
    "Password strength: weak",
    "Password reset: completed",
    "password_check: passed",
    "test_login_password PASSED",
    "tests/test_auth.py::test_password_reset FAILED",
    "Token: 512",
    "tokens: 1200",
    "Secret: Santa",
    "The secret ingredient is cardamom",
    "Your password was changed on 2026-01-05",
    "Your password expires in 30 days",
    "Password last changed: 2026-01-05T09:00",
    "Key: C major",
    "key: value",
    "api key rotation every 90d",
    "secretName: db-credentials",
    "secretKeyRef:\n  name: db\n  key: password",
    "auth: true",
    "Authorization: required",
    "authorization code 483920",
    "token_type: bearer",
    "password_hash = bcrypt.hashpw(pw, salt)",
    'print("password: " + password)',
    'log.info("token=%s", token)',
    'f"password={password}"',
    "let token = tokens[0];",
    "token = next_token2",
    "password = new_password1",
    "func Login(password string) error {",
    'String password = request.getParameter("password");',
    ":param password: The user's password",
    "password (str): Password for the account.",
    "Passwort: falsch",
    "Contraseña: incorrecta",
    "密码: 错误",
    "pass: 12, fail: 3",
    "PASS: test_refund (0.02s)",
    "--- PASS: TestLogin2FA (0.00s)",
    "Forgot password? Click here",
    "password: null",
    "Pin: Berlin",
    "Cookie: chocolate chip",
    "token: USDC",
    "Error: invalid token: signature mismatch",
    "key=order_id",
    "PWD=/home/app",
    "SSH_AUTH_SOCK=/tmp/ssh-XyZ123abC/agent.1",
    "password_min_length=12",
    "design: Helvetica2",
    "shipping: UPS2Day",
    "spin=Up2Down",
    "signature: sha256",
    "rejects a wrong password (12ms)",
    "src/secret:12:import os",
    "existingSecret: postgres-credentials",
    'Secret "db-2026" not found',
    "Passwort: ungültig",
    "Contraseña: obligatoria",
    "password: bcrypt",
    r"name_token = r'[^\W\d]\w*'",
    '"secrets": [{**secret, "n": 1}]',
    "default_rng(2435908729190400)",
    "self.password = password1",
    'password = password.encode("latin1")',
    "let{secret:n}=e,[r,i]=f(1)",
    "token_type=bearer expires_in=3600",
    "Boarding pass: LH4471-23A",
    "| Field | Type |\n|---|---|\n| password | string |\n| email | citext |",
    {"auth": {"method": "saml2_redirect"}},
    {"password": "Required"},
    {"token": "0x1f9840a85d5aF5bf1D1762F925BDADdC4201F984"},
    {"reset_password": "email_sent"},
    {"password_status": "ok"},
    {"password": {"min": 8}},
    {"password": "too short"},
    {"password": "Invalid credentials"},
    {"api_key": "not configured"},
    {"secret": "rotated"},
    {"authorization": "AUTH123456"},
    {"credentials": "MD, PhD"},
    {"type": "password", "text": "Forgot it?"},
    {"name": "reset_password", "content": "Email sent"},
    {"name": "get_api_key", "input": "prod"},
    {"pin": "560001"},
    {"key": "a1b2c3d4e5f6a7b8"},
]


def fill_template(template, value):
    return json.loads(json.dumps(template).replace("@@", "\0").replace("@", value).replace("\0", value + "@"))


@pytest.mark.parametrize("template", TEXT_TEMPLATES + DATA_TEMPLATES, ids=ascii)
def test_only_the_secret_is_replaced(template):
    masked = mask(fill_template(template, "t9Xk2mQv7Lp0w4Rz8N"))
    [placeholder] = masked.credentials
    assert masked.value == fill_template(template, placeholder)
    assert mask(masked.value) == Masked(masked.value)


@pytest.mark.parametrize("value", NON_SECRETS, ids=ascii)
def test_statuses_types_and_expressions_are_not_masked(value):
    assert mask(value) == Masked(value)


@pytest.mark.parametrize("password", ["Winter2026!", "hunter2go", "p4ssW0rd_zz"])
@pytest.mark.parametrize(
    "template",
    [
        "user=clerk pwd=@ port=1",
        "Username: clerk, Password: @, Role: admin",
        "password_confirmation: @",
        "Votre mot de passe temporaire est : @",
        {"element": "Password input field", "text": "@"},
    ],
    ids=ascii,
)
def test_low_entropy_password_is_masked_in_every_occurrence(template, password):
    templates = [template, "It is @, then."]
    assert mask(fill_template(templates, password)).value == fill_template(templates, "[masked password #1]")


SEGMENTS = sorted({segment for text in TEXT_TEMPLATES for segment in text.partition("@")} | set("\0\ud800İ\n\\%7"))


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(SEGMENTS) | st.just("t9Xk2mQv7Lp0") | st.text(max_size=3), max_size=8).map("".join))
def test_arbitrary_text_is_changed_only_by_placeholders(text):
    masked = mask([text, {"password": text}, ["mysql", f"-p{text}"]], ["personal"])
    unmasked_segments = re.split(r"\[masked [^]]*\]", masked.value[0])
    assert re.fullmatch(".+".join(map(re.escape, unmasked_segments)), text, re.S)


WRAPPERS = {
    "json": json.dumps,
    "in an object": lambda text: json.dumps({"log": text, "status": "failed"}),
    "url": lambda text: quote(text, safe=""),
    "ansi": lambda text: f"\x1b[01;31m\x1b[K{text}\x1b[m",
    "japanese": lambda text: f"結果は{text}。以上です",
    "adjacent lines": lambda text: f"user: clerk\n{text}\nrefund: failed",
}
ASSIGNMENTS = [
    "password=@",
    "password: @",
    '"api_key": "@"',
    "Shop(secret_key='<KEY>', password='@')",
    "Bearer @",
    "ghp_@@",
]


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from(ASSIGNMENTS), st.lists(st.sampled_from(list(WRAPPERS)), max_size=3))
def test_secret_is_detected_through_nested_encodings_which_are_preserved(seed, template, wrapper_names):
    secret = "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=20)) + "7Qx"
    if template == "ghp_@@":
        template, secret = "@", f"ghp_{secret}"

    def wrap_value(value):
        text = template.replace("@", value)
        for name in wrapper_names:
            text = WRAPPERS[name](text)
        return text

    masked = mask({"result": [wrap_value(secret)], "reply": f"It is{secret}."})
    [placeholder] = masked.credentials
    assert masked.value == {
        "result": [wrap_value("MASK").replace("MASK", placeholder)],
        "reply": f"It is{placeholder}.",
    }

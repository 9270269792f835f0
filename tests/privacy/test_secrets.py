import json

import pytest

from extractor.privacy.redact import Redactor

RANDOM = ["7c1e94b0a3d85f26e0b7419c2da86f53", "Qm3vZ8pLx0TnB6yKd2Wf", "3f2a9c1e-77b4-4d0a-9e15-c08b6d41a7f2"]
LINE = "MIIEowIBAAKCAQEAx4Ub9kTn2Qw7Lr0ZpVf3HsJd8mYc1NgE6aXo5RtKi+Wu/BvC"


def redacted(text):
    return Redactor().value(text)


@pytest.mark.parametrize("value", RANDOM)
@pytest.mark.parametrize(
    "place",
    [
        "MAPS_KEY={}",
        "export SECRET_SALT_2='{}'",
        "  signing_key: {}",
        'webhookSecretLive = "{}"',
        "https://maps.example/v1?zoom=3&key={}&lang=en",
        "https://files.example/a.pdf?sv=2&sig={}",
        "X-Auth-Key: {}",
        "deploy --client-secret {} --force",
        "Cookie: theme=dark; sid={}; lang=en",
        "curl -b 'cart={}' localhost",
        "ENV MAPS_KEY {}",
        "aws configure set aws_secret_access_key {}",
        "<apiKey>{}</apiKey>",
        "| MAPS_KEY | {} |",
        "define('AUTH_KEY', '{}');",
        "JSESSIONID={}",
        "- name: BILLING_KEY\n    value: {}",
        '{{"env": [{{"name": "BILLING_KEY", "value": "{}"}}]}}',
    ],
)
def test_a_random_value_in_a_secrets_place_is_masked(place, value):
    assert redacted(place.format(value)) == place.format("[KEY_1]")


@pytest.mark.parametrize("value", ["hunter2", "Winter!2031", RANDOM[1]])
@pytest.mark.parametrize(
    "place",
    [
        "mysqldump -h db -u shop -p{} stock",
        "mysql -u shop \\\n  -p'{}' stock",
        "sshpass -p {} ssh -p 2222 box",
        'podman login -u ci -p "{}" registry.example',
        "sshpass -p{} ssh box",
        "keytool -list -storepass {}",
        "openssl pkcs12 -passin pass:{}",
        "smbclient //box/files -U shop%{}",
        "SECRET_ANSWER={}",
        "SET PASSWORD FOR 'shop'@'%' = '{}';",
        "redis-cli -h cache -a {} flushall",
        "echo {} | docker login -u ci --password-stdin",
        "ALTER ROLE shop WITH PASSWORD '{}';",
        "create user shop identified by '{}';",
        "- name: DB_PASSWORD\n    value: {}",
        '[{{"name": "DB_PASSWORD", "value": "{}"}}]',
    ],
)
def test_any_value_in_a_passwords_place_is_masked(place, value):
    assert redacted(place.format(value)) == place.format("[KEY_1]")


@pytest.mark.parametrize("place", ["vendorctl connect -k {} prod", "VENDOR_HANDLE={}Zr5u"])
def test_a_generated_value_needs_no_known_name(place):
    assert RANDOM[1] not in redacted(place.format(RANDOM[1]))


def test_a_secret_with_marks_is_masked_to_its_end():
    secret = "v8#q2(k!x7&n=0z@p4m$j9w_c3)r6t"
    assert redacted(f"SECRET_KEY = '{secret}'") == "SECRET_KEY = '[KEY_1]'"
    assert redacted(f"SIGNING_KEY={secret}") == "SIGNING_KEY=[KEY_1]"


@pytest.mark.parametrize(
    "pem",
    [
        f"-----BEGIN RSA PRIVATE KEY-----\n{LINE}\n{LINE[:9]}",
        f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n{LINE}",
        f"1\t-----BEGIN PRIVATE KEY-----\n     2\t{LINE}\n     3\t{LINE}",
        f"{LINE}\n{LINE}\nMIIEow==\n-----END OPENSSH PRIVATE KEY-----",
    ],
)
def test_a_private_key_that_was_cut_short_is_masked(pem):
    assert (
        redacted(f"{pem}\n... and the rest is cut").removeprefix("1\t") == "[KEY_1]\n... and the rest is cut"
    )


@pytest.mark.parametrize(
    "text",
    [
        "SORT_KEY=created_at_descending CACHE_KEY=user_profile_2024_v2 TOKEN_TTL=360000000000",
        "SECRET_KEY_FILE=/run/secrets/a8f3k2j9x7 KEY_URL=https://vault.example/v1/a8f3k2j9x7",
        "sorted(rows, key=operator.itemgetter(1)); monkey: a8f3k2j9x7b6c5d4",
        "mkdir -p build2031/out && docker run -p 8080:80 app && ssh -p 2222 box",
        "git log -p 7c1e94b0a3d85f26 && git tag -a v1.20.3 && GIT_SHA=7c1e94b0a3d85f26e0b7419c2da86f53",
        "SECRET_NAME=orders, then Das Passwort ist nicht korrekt",
        "mysql -u shop -p stock; mysql -P 3306",
        'redis-cli -a "$REDIS_PASSWORD" ping',
        'input("Enter password ", "again")',
        "Cookie: theme=dark; layout=compact_two_columns",
        "A key file starts with -----BEGIN PRIVATE KEY----- and has no passphrase",
        json.dumps({"key": "uploads/9f8e7d6c5b4a/photo.jpg", "name": "colour", "value": "a8f3k2j9x7b6c5d4"}),
    ],
)
def test_what_only_stands_near_such_a_place_stays(text):
    assert redacted(text) == text


@pytest.mark.parametrize("mark", ["#", "№", "$", "*", "/", "CC-", "visa_", ":#"])
def test_a_number_is_found_after_any_mark(mark):
    text = f"{mark}4111111111111111, {mark}219-09-9999, {mark}415-555-0132"
    assert redacted(text) == f"{mark}[CARD_1], {mark}[NATIONAL_ID_1], {mark}[PHONE_1]"


def test_a_cue_reaches_over_marks():
    assert (
        redacted("phone #: 4155550132, passport »X1234567") == "phone #: [PHONE_1], passport »[NATIONAL_ID_1]"
    )


@pytest.mark.parametrize("value", ["Kw7mP2xq9Z", "r4#Lq8!vT2$mX9%b"])
@pytest.mark.parametrize(
    "place",
    [
        "DB_PASSWORD_STAGING={}",
        "BROKER_DEFAULT_PASS={}",
        "SSHPASS={} sshpass -e ssh box",
        "JWT_SECRET: {}",
        "+MAPS_KEY={}",
        ".env:12:MAPS_KEY={}",
        "- name: MAPS_KEY\n  value: {}",
    ],
)
def test_a_short_or_marked_value_under_a_settings_name_is_masked(place, value):
    assert redacted(place.format(value)) == place.format("[KEY_1]")


def test_a_password_flag_is_found_in_a_command_that_is_a_list():
    assert redacted(["mysql", "-phunter2", "-e", "select 1"]) == ["mysql", "-p[KEY_1]", "-e", "select 1"]
    assert redacted(["sshpass", "-p", "hunter2", "ssh", 22]) == ["sshpass", "-p", "[KEY_1]", "ssh", 22]
    assert "27017:27017" in redacted("docker run --name mongodb -p 27017:27017 mongo")


def test_a_value_that_was_masked_stays_so_when_another_process_appends_it_bare(make):
    values = {"SECRET_KEY_BASE=": RANDOM[0] * 4, "my phone ": "4155550188", "passport ": "K7654321"}
    for turn in (" ".join(map("".join, values.items())), " or ".join(values.values())):
        make().submit([("user", turn), ("assistant", "Noted.")], conversation_id="c", append=True)
    assert make().transcript("c").messages[2].content == "[KEY_1] or [PHONE_1] or [NATIONAL_ID_1]"

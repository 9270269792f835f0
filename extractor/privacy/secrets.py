"""Keys, tokens and passwords. The patterns read text that `fold` has made plain."""

import base64
import re

from extractor.privacy.patterns import Pattern
from extractor.privacy.scripts import UNSPACED
from extractor.privacy.vocabulary import is_everyday

_KEY_PREFIXES = (
    r"gsk_|sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|hf_|lsv2_|npm_|whsec_"
    r"|xai-|AIza|ya29\.|GOCSPX-|SG\.|pypi-|shp(?:at|ss|ca)_|dop_v1_|hvs\.|pplx-|r8_|tvly-|AGE-SECRET-KEY-"
)
_PASSWORD = (
    r"(?:pass(?:word|wd|phrase|code)|pwd|contrase[ñn]a|mot de passe|passwort|kennwort|senha"
    r"|(?:db|sql|pg|redis|smtp|mail|ftp|ssh|auth|proxy|admin|root|user|app)_pass"
    r"|[пП]ароль|密码|密碼|パスワード|비밀번호|รหัสผ่าน)"
)
_NEEDS_PASSWORD = r"(?i)pass|pwd|contrase|kennwort|senha|пароль|密[码碼]|パスワード|비밀번호|รหัสผ่าน"
_TOKEN = r"(?:api[ _-]?key|secret(?:[ _-]?(?:access[ _-]?)?key)?|(?:account|private|access)[_-]?key|token)"
_NEEDS_TOKEN = "earer|[kK]ey|KEY|ecret|SECRET|oken|TOKEN"
_SIGN = r"""["'\]*]{0,2}[ \t]{0,4}(?:=>|:=|[:=](?![=:]))\*{0,2}[ \t]{0,4}"""
_IS = (
    r"(?:(?: for [^\n.,]{1,40}?)? (?:is|was|es|est|ist|lautet|é)(?: now| still)?:? "
    r"| ?[是为為は는은]:? ?| คือ ?)"
)
_UNQUOTED = rf"""(?P<value>[^\s"'`\x00{UNSPACED}、。][^\s\x00{UNSPACED}、。]{{0,199}})"""

_PASSWORD_FIELD = re.compile(rf"(?i)(?:{_PASSWORD}(?:[_-]?(?:\d|confirm\w*))?|^pass|^pin|^cv[vc])$")
# Source code and templates name a password without giving it.
_CODE = re.compile(
    r"""(?i:none|null|nil|true|false|undefined|str|string|bytes|any|optional|required|redacted|x+)\W*$
    | [A-Za-z_.]+[(\[](?:$|["'\[\])]|[a-z_.]+(?:[\]),=(]|$)) | [a-z_.]+\(       # a call or a subscript
    | (?i:password|passwd|pwd)\W*$ | [a-z]+Password\W*$                         # a variable
    | (?=[A-Za-z]*[._][A-Za-z_.]+\W*$)
      (?i:.*(?:pass|pwd|secret|token|key|self|this|settings|conf|env|args|opt|param|request|form|user|val))
    | \$\{ | \$\( | \$[A-Z_]+$ | \{\{ | \{[\w.]*\} | <[^>]*>?$ | %[s(]          # a template
    | \[[A-Z][A-Z0-9_]*\] | ~?/[a-z]+/[\w/.-]*$ | \W+$""",
    re.X,
)
_TEMPLATE = re.compile(
    r"\$\{.*\}|\$[A-Z_]+|\{\{.*\}\}|\{[\w.]*\}|<.*>|%s|\[[A-Z][A-Z0-9_]*\]|\W*"
    r"|pass(?:word)?|None|true|false|yes|no|/[a-z]+/[\w/.-]*"
)
_DESCRIBES_A_PASSWORD = re.compile(
    r"""(?:\w{2,}(?:ed|ing|ly|ble)|wrong|right|correct|incorrect|invalid|valid|weak|strong|safe|secure|insecure|empty
    |blank|fine|ok|okay|good|bad|short|long|old|new|lost|gone|forgotten|stolen|set|reset|sent|same|different|null
    |unknown|known|private|secret|temporary|optional|mandatory|necessary|active|ready|hidden|chosen|shown|given|broken
    |incorrecta?|falsch|it|that|this|there|here|not|what|too)""",
    re.X | re.I,
)


def is_password_field(key: str) -> bool:
    """Whether the whole of a JSON field with this name is a password."""
    return bool(_PASSWORD_FIELD.search(key[-40:]))


def quoted_password(text: str) -> int:
    """How much of a value with known ends is a password. A template or a form's message is none."""
    return 0 if _TEMPLATE.fullmatch(text) or _is_sentence(text) else len(text)


def _is_sentence(text: str) -> bool:
    words = text.lower().rstrip(".:").split()
    has_the_form = text.endswith((".", ":")) or "password" in words
    return has_the_form and len(words) > 1 and all(is_everyday(word.strip(",")) for word in words)


def _random_tail(text: str) -> int:
    """A key has a long random part, which `npm_package_devDependencies` and `sk-learn-examples` lack."""
    for part in re.findall(r"[A-Za-z0-9]{8,}", text):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", part)
        is_words = (
            sum(len(word) for word in words if len(word) > 2 and is_everyday(word.lower())) > len(part) / 2
        )
        if not is_words and (len(part) >= 20 or len(words) > 2 or not part.isalpha()):
            return len(text)
    return 0


def _token(text: str) -> int:
    if re.search(r"\d", text) and re.search("[A-Za-z]", text):
        return len(text)
    return 0 if _CODE.match(text) else _random_tail(text)


def _basic_credentials(text: str) -> int:
    try:
        decoded = base64.b64decode(text + "==").decode()
    except ValueError:
        return 0
    return len(text) if ":" in decoded and decoded.isprintable() else 0


def _assigned(text: str) -> int:
    """How much of the word after `password=` is the password."""
    value = re.split(r"""[,;&]\w+=|["'`][,;)}\]]|["'`]$""", text)[0].rstrip(".,;")
    if _CODE.match(value):
        return 0
    return len(value.rstrip(")") if "(" not in value else value)


def _spoken(text: str) -> int:
    """The same after "my password is", where a description is as likely as a password."""
    return 0 if _DESCRIBES_A_PASSWORD.fullmatch(text.rstrip(".,;!?)")) else _assigned(text)


def _unusual(text: str) -> int:
    """The same in the middle of a sentence, where an everyday word is only the sentence going on."""
    words = re.split("[-']", text.rstrip(".,;:!?)").lower())
    return 0 if all(map(is_everyday, words)) else _spoken(text)


def _with_a_digit(text: str) -> int:
    return _assigned(text) if re.search(r"\d", text) and len(text) > 5 else 0


# Longer and surer forms come first, so that a key's tail is not taken for something else.
SECRETS = [
    Pattern(
        "KEY",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        r"(?:(?:[^-]|-(?!----)){0,20000}-----END [A-Z ]{0,40}-----|(?:\s{1,9}[A-Za-z0-9+/=]{16,}){1,400})",
        "-----BEGIN",
    ),
    Pattern("KEY", rf"(?<![A-Za-z0-9])(?:{_KEY_PREFIXES})[\w.-]{{15,400}}[\w-]", _KEY_PREFIXES, _random_tail),
    Pattern("KEY", r"\b(?:A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]{8,})", "A[KS]IA|eyJ"),
    Pattern(
        "KEY",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<value>[\w/-]{20,})",
        r"hooks\.slack|/webhooks/",
    ),
    Pattern("KEY", r"""://[^\s/:"']{0,100}:(?P<value>[^\s/"]{1,200})@(?=[\w\[])""", "://", quoted_password),
    Pattern("KEY", r"(?i)\bbasic (?P<value>[a-z0-9+/]{6,2000}={0,2})", "asic |ASIC ", _basic_credentials),
    Pattern(
        "KEY",
        r"""\bcurl [^\n]{0,300}?(?<= )(?:-u|--user) ?["']?[^\s:]{1,100}:(?P<value>[^\s"']{1,200})""",
        "curl ",
        quoted_password,
    ),
    Pattern(
        "KEY",
        rf"""(?i)(?:bearer |authorization: token |{_TOKEN}(?:{_IS}|{_SIGN})["']?)"""
        r"(?P<value>[\w+/=~-][\w.+/=~-]{14,4000}[\w=])",
        _NEEDS_TOKEN,
        _token,
    ),
    Pattern("KEY", rf"""(?:SECRET|TOKEN|(?:API|SECRET|ACCESS)_?KEY)=["']?{_UNQUOTED}""", "[TNY]=", _assigned),
    Pattern(
        "KEY",
        rf"""(?i)(?:{_PASSWORD}(?:{_SIGN}|{_IS}| to )|--password )[bru]?"""
        r"""(?:(?P<quote>["'`])|[“「])(?P<value>[^\s\x00][^\n\x00]{0,200}?)(?:(?P=quote)(?![a-z0-9])|[”」])""",
        _NEEDS_PASSWORD,
        quoted_password,
    ),
    Pattern("KEY", rf"(?i)<{_PASSWORD}>(?P<value>[^<\n]{{1,200}})</", _NEEDS_PASSWORD, quoted_password),
    # A form's line holds nothing but the password, which may have spaces.
    Pattern(
        "KEY",
        r"(?im)^[ \t*-]{0,8}(?:pass(?:word|phrase)): "
        r"(?P<value>[\w!?@$%&*-]{1,40}(?: [\w!?@$%&*-]{1,40}){1,7})\r?$",
        _NEEDS_PASSWORD,
        quoted_password,
    ),
    Pattern("KEY", rf"(?i)(?:{_PASSWORD}=(?!=)|--password (?!-)){_UNQUOTED}", _NEEDS_PASSWORD, _assigned),
    Pattern(
        "KEY",
        rf"(?im){_PASSWORD}(?:{_SIGN}|{_IS}){_UNQUOTED}(?:(?<=[.,;!])(?!\S)|(?=\s*$|[{UNSPACED}、。]))",
        _NEEDS_PASSWORD,
        _spoken,
    ),
    Pattern("KEY", rf"(?i){_PASSWORD}(?:{_SIGN}|{_IS}| to ){_UNQUOTED}", _NEEDS_PASSWORD, _unusual),
    Pattern(
        "KEY", rf"(?i)(?:password |密[码碼] ?)(?=[a-z0-9]){_UNQUOTED}", "assword |密[码碼]", _with_a_digit
    ),
    Pattern(
        "KEY",
        rf"""(?i)(?<![a-z])(?:pin|cv[vc]2?)(?: code| number)?(?:{_SIGN}|{_IS})"""
        r"""["']?(?P<value>\d{3,8})(?!\w)""",
        "(?i)pin|cv[vc]",
    ),
]

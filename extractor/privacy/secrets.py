"""Keys, tokens and passwords. The patterns read text that `fold` has made plain."""

import base64
import functools
import re

from extractor.privacy.patterns import Pattern
from extractor.privacy.scripts import UNSPACED
from extractor.privacy.vocabulary import grammar_words, is_everyday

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
# Any name with one of these among its words may hold a secret. The value's randomness then decides.
_SECRET_NAME = (
    r"(?:(?<![A-Za-z])|(?-i:(?=[A-Z][a-z])))(?:(?:api)?keys?|secrets?|tokens?|(?:require)?pass(?:word)?|pwd"
    r"|credentials?|auth|authorization|login|cookies?|salt|sig|signature|(?-i:sessionid|[A-Z]*SESS(?:ION)?ID))"
    r"(?:(?:[_.-]|(?-i:(?=[A-Z0-9])))[\w.-]{0,30})?"
)
_NEEDS_NAME = "(?i)key|secret|token|pass|pwd|credential|auth|login|cookie|salt|sig|sess"
# Under these names, any value is one.
_SURELY_SECRET = (
    r"SECRET(?:_(?!NAME|ID|FILE|PATH|DIR|UR[LI]|ARN|TYPE)[A-Z]+){0,5}|TOKEN|(?:API|SECRET|ACCESS)_?KEY"
)
# An assignment, or Kubernetes' way: `name: X`, and then `value: Y`.
_SIGN = r"""["'\]*]{0,2}(?:,?\s{1,40}["']?[vV]alue["']?)?[ \t]{0,4}(?:=>|:=|[:=](?![=:]))\*{0,2}[ \t]{0,4}"""
_IS = (
    r"(?:(?: for [^\n.,]{1,40}?)? (?:is|was|es|est|ist|lautet|é)(?: now| still)?:? "
    r"| ?[是为為は는은]:? ?| คือ ?)"
)
# What else may stand between a name and its value: a space, the end of a tag, a table's bar, or `', '`.
_GAP = rf"""(?:{_SIGN}|{_IS}|[ >]|["'`]?(?:,| \|) ?)"""
_UNQUOTED = rf"""(?P<value>[^\s"'`\x00{UNSPACED}、。][^\s\x00{UNSPACED}、。]{{0,199}})"""
_SHELL_WORD = (
    r"""(?P<quote>["'])?(?P<value>(?(quote)[^"'\n\x00]{1,200}|[^\s"'`;|\x00-][^\s"'`;|\x00]{0,199}))"""
)
_OPAQUE = r"(?P<value>[\w+/~%-][\w.+/~%:-]{10,4000}[\w+/-]={0,2})"
_BASE64 = "[A-Za-z0-9+/=]"
# The short flags that take a password however plain it looks, and the commands in which they do.
_PASSWORD_FLAGS = {
    "-p": r"(?:mysql|mariadb)[a-z_-]{0,9}|7z[ar]?|(?:un)?rar",
    "-p ?": r"sshpass|login|mongo[a-z]{0,7}|cqlsh|cypher-shell",
    "-P ": r"sqlcmd|bcp|(?:un)?zip|ipmitool|mosquitto_[ps]ub",
    "(?:-a|--pass) ": r"(?:redis|valkey)-[a-z]+",
    "-w ": r"ldap[a-z]+",
}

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
    r"|pass(?:word)?|None|true|false|yes|no|/[a-z]+/[\w/.-]*|\d+:\d+"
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
    words = text.lower().rstrip(".:").replace(",", " ").split()
    may_be_a_message = len(words) > 1 and (text.endswith((".", ":")) or "password" in words)
    is_a_message = may_be_a_message and all(map(is_everyday, words))
    return 0 if is_a_message or _TEMPLATE.fullmatch(text) else len(text)


def _random_tail(text: str) -> int:
    """A key has a long random part, which `npm_package_devDependencies` and `sk-learn-examples` lack."""
    for part in re.findall(r"[A-Za-z0-9]{8,}", text):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", part)
        everyday = "".join(word for word in words if len(word) > 2 and is_everyday(word.lower()))
        is_words = len(everyday) > len(part) / 2
        if not is_words and (len(part) >= 20 or len(words) > 2 or not part.isalpha()):
            return len(text)
    return 0


def _token(text: str) -> int:
    is_mixed = re.search(r"\d", text) and re.search("[A-Za-z]", text)
    return len(text) if is_mixed or (_random_tail(text) and not _CODE.match(text)) else 0


def _random_value(text: str, shortest: int = 12) -> int:
    """All of a named value if it is a secret. A path, a link, code, a count and a short id are none."""
    is_place = re.match(r"\w+://|[~.]{0,2}/[a-z]+/|[\w/.-]+\.[a-z]{2,4}$", text)
    letters = re.sub(r"[\W_]", "", text)
    if is_place or len(letters) < (24 if letters.isdigit() else shortest) or _CODE.match(text):
        return 0
    # In `user_profile_2024_v2`, most is words and plain numbers. Other marks only hide how jumbled it is.
    parts = re.findall(r"[A-Za-z0-9]+", re.sub(r"[^\w./:-]", "", text))
    jumbled = [part for part in parts if _random_tail(part) or re.search(r"\d[A-Za-z]|[a-z][A-Z]\d", part)]
    return len(text) if 3 * sum(map(len, jumbled)) > len(letters) else 0


def _generated(text: str) -> int:
    """With no name to go by, only a jumble of capitals, small letters and digits counts. A hash has fewer."""
    is_mixed = all(re.search(kind, text) for kind in ("[A-Z]", "[a-z]", r"\d"))
    return _random_value(text) if is_mixed else 0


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
    is_grammar = any(words[0] in listed for listed in grammar_words().values())
    return 0 if is_grammar or all(map(is_everyday, words)) else _spoken(text)


def _with_a_digit(text: str) -> int:
    return _assigned(text) if re.search(r"\d", text) and len(text) > 5 else 0


# Under the name of a key in an env file or a query, a shorter value counts too.
_random_setting = functools.partial(_random_value, shortest=8)
_secret = functools.partial(Pattern, "KEY")

# Longer and surer forms come first, so that a key's tail is not taken for something else.
SECRETS = [
    _secret(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        r"(?:(?:[^-]|-(?!----)){0,20000}-----END [A-Z ]{0,40}-----"
        # Cut short: its lines may be numbered or follow headers, and the last is of any length.
        rf"|(?:\s{{1,9}}[A-Z][\w-]+: [^\n]{{1,80}}){{0,4}}(?:[^A-Za-z]{{1,20}}?{_BASE64}{{16,}}){{0,400}}"
        rf"(?:[^A-Za-z]{{1,20}}?{_BASE64}{{1,15}}(?![\w+/=]| [a-z]))?)",
        "-----BEGIN",
        lambda text: 0 if re.fullmatch("-----BEGIN[A-Z ]+-----", text) else len(text),
    ),
    _secret(
        rf"(?<!{_BASE64}){_BASE64}{{16,99}}+(?>[^A-Za-z]{{1,20}}?{_BASE64}{{16,99}}+){{0,99}}+"
        rf"(?>[^A-Za-z]{{1,20}}?{_BASE64}{{1,15}}+(?=\s))?[^A-Za-z]{{0,20}}?"
        r"-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----",
        "-----END [A-Z ]{0,20}PRIVATE",
    ),
    _secret(rf"(?<![A-Za-z0-9])(?:{_KEY_PREFIXES})[\w.-]{{15,400}}[\w-]", _KEY_PREFIXES, _random_tail),
    _secret(r"\b(?:A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]{8,})", "A[KS]IA|eyJ"),
    _secret(
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<value>[\w/-]{20,})",
        r"hooks\.slack|/webhooks/",
    ),
    _secret(r"""://[^\s/:"']{0,100}:(?P<value>[^\s/"]{1,200})@(?=[\w\[])""", "://", quoted_password),
    _secret(r"(?i)\bbasic (?P<value>[a-z0-9+/]{6,2000}={0,2})", "asic |ASIC ", _basic_credentials),
    _secret(
        r"""\b(?:curl|lftp|smbclient) [^\n]{0,300}?(?<= )(?:-[uU]|--user) ?["']?[^\s:%,]{1,100}[:%,]"""
        r"""(?P<value>[^\s"']{1,200})""",
        "curl |lftp |smbclient ",
        quoted_password,
    ),
    *(
        _secret(
            rf"(?<= ){flag}{_SHELL_WORD}",
            commands,
            quoted_password,
            after=rf"\b(?:{commands})(?: (?!{flag})[^\s|;&]*)* {flag}[\"']?$",
        )
        for flag, commands in _PASSWORD_FLAGS.items()
    ),
    _secret(rf"""(?<= )(?:-[A-Za-z] ?|--[a-z-]+(?<!id)[ =])["']?{_OPAQUE}(?![^\s"'])""", " -", _generated),
    _secret(
        rf"\b(?:echo|printf)(?: -n)? {_SHELL_WORD}[\"']? ?\| ?(?:sudo -S|[^\n|]{{1,200}}--password-stdin)",
        "-S|-stdin",
        quoted_password,
    ),
    _secret(
        r"(?i)(?:password(?: for \S+ =)?[ (]|identified (?:with \w+ )?by )"
        r"""['"](?P<value>[^\s,)+;'"][^\n'"]{0,200})['"]""",
        "(?i)password|identified",
        quoted_password,
    ),
    # Where its ends are known, a value may hold any mark.
    _secret(
        rf"""(?i){_SECRET_NAME}{_GAP}[bru]?["'](?P<value>[^\s"'\x00]{{12,4000}})["']""",
        _NEEDS_NAME,
        lambda text: _random_value(text.replace("(", "_")),
    ),
    _secret(
        rf"""(?:(?=[A-Z]{{3}})(?i:{_SECRET_NAME})|PASS){_SIGN}["']?(?P<value>[^\s"'\x00]{{8,4000}})""",
        _NEEDS_NAME,
        _random_setting,
    ),
    _secret(r"(?i)[?&](?:\w+_)?(?:key|token|secret)=(?P<value>[\w%.~-]{8,4000})", "[?&]", _random_setting),
    _secret(
        rf"""(?i)(?:bearer |authorization: token |{_TOKEN}(?:{_IS}|{_SIGN})["']?)"""
        r"(?P<value>[\w+/=~-][\w.+/=~-]{14,4000}[\w=])",
        _NEEDS_TOKEN,
        _token,
    ),
    _secret(rf"""(?:{_SURELY_SECRET})=["']?{_UNQUOTED}""", "[A-Z]=", _assigned),
    _secret(rf"(?i){_SECRET_NAME}{_GAP}{_OPAQUE}", _NEEDS_NAME, _random_value),
    _secret(rf"={_OPAQUE}", "(?i)cookie| -b ", _random_value, after=r"(?i)cookies?\b|curl (?:.* )?-b "),
    _secret(rf"""\b[A-Z][A-Z0-9_]{{2,60}}=["']?(?=\S{{24}}){_OPAQUE}""", "[A-Z0-9]=", _generated),
    _secret(
        rf"""(?i)(?:{_PASSWORD}(?:{_SIGN}|{_IS}| to )|--password )[bru]?"""
        r"""(?:(?P<quote>["'`])|[“「])(?P<value>[^\s\x00][^\n\x00]{0,200}?)(?:(?P=quote)(?![a-z0-9])|[”」])""",
        _NEEDS_PASSWORD,
        quoted_password,
    ),
    _secret(rf"(?i)<{_PASSWORD}>(?P<value>[^<\n]{{1,200}})</", _NEEDS_PASSWORD, quoted_password),
    # A form's line holds nothing but the password, which may have spaces.
    _secret(
        r"(?im)^[ \t*-]{0,8}(?:pass(?:word|phrase)): "
        r"(?P<value>[\w!?@$%&*-]{1,40}(?: [\w!?@$%&*-]{1,40}){1,7})\r?$",
        _NEEDS_PASSWORD,
        quoted_password,
    ),
    _secret(rf"(?i)(?:{_PASSWORD}=(?!=)|--password (?!-)){_UNQUOTED}", _NEEDS_PASSWORD, _assigned),
    _secret(
        rf"(?im){_PASSWORD}(?:{_SIGN}|{_IS}){_UNQUOTED}(?:(?<=[.,;!])(?!\S)|(?=\s*$|[{UNSPACED}、。]))",
        _NEEDS_PASSWORD,
        _spoken,
    ),
    _secret(rf"(?i){_PASSWORD}(?:{_SIGN}|{_IS}| to ){_UNQUOTED}", _NEEDS_PASSWORD, _unusual),
    _secret(
        r"(?i)(?:password | -[a-z-]*pass[a-z]* (?:pass:)?|user \S+ identified by |密[码碼] ?)"
        rf"(?=[a-z0-9]){_UNQUOTED}",
        "(?i)pass|identified|密[码碼]",
        _with_a_digit,
    ),
    _secret(
        rf"""(?i)(?<![a-z])(?:pin|cv[vc]2?)(?: code| number)?(?:{_SIGN}|{_IS})"""
        r"""["']?(?P<value>\d{3,8})(?!\w)""",
        "(?i)pin|cv[vc]",
    ),
]

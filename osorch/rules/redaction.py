"""The definition of a secret, shared by the host, the client and exports.

Patterns are compiled on first use, because the client imports this module at startup.
"""

import json
import re
from collections.abc import Collection, Mapping

MASK = "[redacted]"

_SECRET_WORD = "(?:key|token|secret|password|passwd)"
_SECRET_NAME = (
    r"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|(TOKEN|KEY)S?(_|$)"
    r"|(^|_)(AUTH|PASS|PWD|PAT)(_|$)"
)
# Masking rewrites text, so it skips names such as FIRST_PASS, which are only not forwarded.
_MASKED_NAME = "(?i)KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL"
_SECRET_VALUE = rf"(?i)://[^/\s@]+@|/t/[\w-]{{20}}|{_SECRET_WORD}=|\bsk-[\w-]{{16}}|PRIVATE KEY"
_URL_PASSWORD = r"://[^\s/:@]*:([^\s/@]+)@"
_HEADER_VALUE = rf"(?im)^[\w-]*(?:{_SECRET_WORD}|auth)[\w-]*:(?: *\w+ )? *(\S+)"
# Masking a shorter value would also mask ordinary words.
_MIN_SECRET_LENGTH = 8
# Each starts with a literal, which lets the search skip through megabytes of output.
_KEY_FORMATS = {
    "sk-": r"(?=[\w-]{0,200}\d)(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{30,}",
    "osorch": r"\.s_\w+\.[0-9a-f]{48}",
    "github_pat_": r"\w{30,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "xox": r"[abprs]-[A-Za-z0-9-]{20,}",
    # Without a digit, a peptide sequence is more likely.
    "AKIA": r"(?=[A-Z]{0,15}\d)[A-Z0-9]{16}(?![A-Za-z0-9+/])",
    "AIza": r"[\w-]{35}(?![A-Za-z0-9+/])",
}
# These two have false positives, so they suit only text that is displayed and never executed.
_SECRET_IN_PROSE = (
    rf"""(?i)({_SECRET_WORD}["']?\s*(?:[=:]|\bis\b)\s*["']?|\bbearer\s+|://[^\s/:]+:)"""
    r"""[^\s"'@]{4,}"""
)
_SECRET_IN_CODE = (
    rf"""(?i)({_SECRET_WORD}\w{{0,20}}["'\]]{{0,2}}\s*[=:,]\s*["']"""
    rf"""|%(?:set_)?env \w*{_SECRET_WORD}\w*[= ]|://[^\s/:]{{1,99}}:(?=\S{{1,99}}@))"""
    r"""[^\s"'@]{6,}"""
)


def is_secret_variable(name: str, value: str = "") -> bool:
    """Return whether the name or the value of an environment variable indicates a secret."""
    return bool(re.search(_SECRET_NAME, name) or re.search(_SECRET_VALUE, value))


def mask_assigned_secrets(source: str) -> str:
    """Mask the strings that `source` assigns to secret names. The result may not execute."""
    return re.sub(_SECRET_IN_CODE, rf"\1{MASK}", source)


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []
        self._key_patterns = [
            re.compile(rf"{prefix}(?:(?<![A-Za-z0-9+/_-]{prefix})|(?<=\\[nt]{prefix})){suffix}")
            for prefix, suffix in _KEY_FORMATS.items()
        ]

    def register_secrets(
        self, variables: Mapping[str, str], credentials: Collection[str] = ()
    ) -> None:
        """Register the values of secret variables, of those in `credentials`, and URL passwords."""
        secrets = set(self._secrets)
        for name, value in variables.items():
            is_url = value.startswith(("http://", "https://"))
            candidates = re.findall(_URL_PASSWORD, value) if is_url else []
            if re.search(_MASKED_NAME, name) or (name in credentials and not is_url):
                candidates += [value.strip(), *re.findall(_HEADER_VALUE, value)]
            for secret in filter(_is_maskable, candidates):
                secrets |= {secret, json.dumps(secret, ensure_ascii=False)[1:-1]}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """Mask registered secrets and well-known key formats. JSON text stays valid."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        for pattern in self._key_patterns:
            text = pattern.sub(MASK, text)
        return text

    def format_preview(self, text: str, length: int = 160) -> str:
        """Return `text` as one masked line of at most `length` characters."""
        line = " ".join(re.sub(_SECRET_IN_PROSE, rf"\1{MASK}", self(text)[: 4 * length]).split())
        return line if len(line) <= length else line[: length - 1] + "…"


def _is_maskable(value: str) -> bool:
    is_path_or_number = value.startswith("/") or value.replace(".", "").isdigit()
    return len(value) >= _MIN_SECRET_LENGTH and not is_path_or_number

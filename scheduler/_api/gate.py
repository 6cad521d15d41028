"""Who is calling: the holder of a token; or, with no tokens, a program on this machine."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from starlette.requests import Request

from scheduler._api.failures import Refused
from scheduler._listening import is_loopback
from scheduler._model.context import END_USER
from scheduler._model.input.documents import lines_of, load_document
from scheduler._model.input.parsing import BLANK, CommaList, Name, Value, parse
from scheduler.errors import Forbidden, InvalidConfig

Context = dict[str, Any]

_SHORTEST_TOKEN = 16
_OF_A_PROXY = "forwarded", "x-forwarded-for", "x-real-ip", "via"


class _Holder(Value):
    user: Name
    project: Name | None = None
    roles: CommaList = ("member",)
    #: Checked by hand, since an error must not quote it.
    token: Annotated[Any, Field(repr=False)] = None
    sha256: Any = None

    @classmethod
    def expand(cls, raw: Any) -> object:
        if raw.keys() - cls.model_fields.keys():
            # The unknown key is not named, since it may be a token that lacks its space.
            keys = ", ".join(cls.model_fields)
            raise ValueError(f"may have only the keys {keys}, each with a colon and a space")
        for key in ("project", "roles"):
            if key in raw and raw[key] is None:
                raise ValueError(f"{key} {BLANK}")
        return raw

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.token is None) == (self.sha256 is None):
            raise ValueError("needs either token or sha256")
        if self.token is None:
            if not _is_like("[0-9a-fA-F]{64}", self.sha256):
                raise ValueError("sha256 must be 64 hexadecimal digits")
        elif not _is_like(f"[!-~]{{{_SHORTEST_TOKEN},}}", self.token):
            raise ValueError(
                f"token must be text of {_SHORTEST_TOKEN} or more ASCII characters, with no spaces"
            )
        return self

    @property
    def digest(self) -> str:
        return str(self.sha256).lower() if self.token is None else _digest(self.token)


class Tokens:
    """A browser sends no bearer token by itself, so other sites need no keeping out."""

    def __init__(self, path: Path) -> None:
        self.read(path)

    def read(self, path: Path) -> None:
        """Replace them all, or raise and keep the old ones."""

        def bad(cause: object) -> InvalidConfig:
            return InvalidConfig(f"[api] tokens_file: {path}: {cause}")

        try:
            document = load_document(content := path.read_bytes())
        except OSError as problem:
            raise bad(problem.strerror) from None
        except ValueError as problem:
            # The parser's own words could quote a token.
            line = re.match(r"line \d+: |", str(problem))
            raise bad(f"{line and line[0]}is not YAML that can be read") from None
        entries = document.get("tokens") if isinstance(document, dict) else None
        if not (isinstance(entries, list) and all(isinstance(one, dict) for one in entries)):
            raise bad("must have the key tokens, with a list of {user, token, project, roles}")
        if len(document) > 1:
            raise bad("may have only the key tokens")

        def bad_entry(number: int, cause: str) -> InvalidConfig:
            (line,) = lines_of(content, [("tokens", number)])
            return bad(f"line {line}: tokens[{number}]: {cause}")

        contexts: dict[str, Context] = {}
        for number, entry in enumerate(entries):
            holder = parse(_Holder, entry, functools.partial(bad_entry, number))
            if holder.digest in contexts:
                raise bad_entry(number, "an earlier entry has the same token")
            # It always has a user, since an empty context is an operator's.
            contexts[holder.digest] = {
                "user_id": holder.user,
                "project_id": holder.project,
                "roles": list(holder.roles),
                END_USER: True,
            }
        self._contexts = contexts

    def admit(self, request: Request) -> Context:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        # Digests are compared, so the time that this takes tells nothing of a token.
        if is_bearer and (context := self._contexts.get(_digest(token.strip()))):
            return context
        cause = "the token is not known" if is_bearer else "send Authorization: Bearer TOKEN"
        raise Refused("Unauthorized", cause, {"WWW-Authenticate": "Bearer"})


def admit_local(request: Request) -> Context:
    """Refuse what another site makes this machine's browser send. The rest is an operator's."""
    host = request.headers.get("host", "")
    named = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::[0-9]+)?", host)
    # Another name may be a site's own, pointed here to get round the same-origin rule.
    if not (named and is_loopback(named[1] or named[2])):
        raise Forbidden("without [api] tokens_file, Host must be localhost or a loopback address")
    if request.headers.get("authorization"):
        # Its sender takes itself for a tenant, and the operator likely for guarded.
        raise Forbidden("a token was sent, but [api] tokens_file is not set")
    if any(name in request.headers for name in _OF_A_PROXY):
        raise Forbidden("the request came through a proxy, but [api] tokens_file is not set")
    own = f"{request.scope['scheme']}://{host}"
    site = request.headers.get("sec-fetch-site", "none")
    if request.headers.get("origin", own) != own or site not in ("none", "same-origin"):
        raise Forbidden("another web site may not make calls")
    return {}


def _is_like(pattern: str, value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()

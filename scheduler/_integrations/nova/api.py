"""An OpenStack API, reached with keystoneauth. Any failure to get an answer is `Unavailable`."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

from keystoneauth1 import adapter, exceptions, loading, session
from oslo_config import cfg

from scheduler._integrations.nova.settings import naming_bad_values
from scheduler.errors import InvalidConfig, Unavailable

Json = dict[str, Any]
#: A configuration, and a section of it that may have credentials.
Section = tuple[cfg.ConfigOpts, str]

_TIMEOUT_S = 30
# As many as there are threads that answer calls, and those that read the mirror.
_CONNECTIONS = 80
_LONGEST_CAUSE = 300
# Nova's own default.
_INTERFACES = ["internal", "public"]


class Rejected(Exception):
    """An answer with one of the statuses that the caller expects."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Api:
    service_type: ClassVar[str]
    microversion: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, endpoint: adapter.Adapter) -> None:
        self._endpoint = endpoint

    @classmethod
    def connect(cls, own: Section, *others: Section) -> Self:
        """With the credentials of the first section that has any. `own` may name the endpoint."""
        sections = own, *others
        for conf, name in sections:
            loading.register_session_conf_options(conf, name)
            loading.register_auth_conf_options(conf, name)
            loading.register_adapter_conf_options(conf, name)
        with naming_bad_values():
            conf, name = _with_credentials(sections)
            try:
                auth = loading.load_auth_from_conf_options(conf, name)
            except exceptions.ClientException as problem:
                raise InvalidConfig(f"[{name}]: {problem}") from None
            timeout = conf[name].timeout or _TIMEOUT_S
            http = loading.load_session_from_conf_options(conf, name, auth=auth, timeout=timeout)
            for scheme in ("http://", "https://"):
                http.mount(scheme, session.TCPKeepAliveAdapter(pool_maxsize=_CONNECTIONS))
            given, lent = own[0][own[1]], conf[name]
            return cls(
                adapter.Adapter(
                    http,
                    service_type=cls.service_type,
                    interface=given.valid_interfaces or lent.valid_interfaces or _INTERFACES,
                    region_name=given.region_name or lent.region_name,
                    endpoint_override=given.endpoint_override
                    or (lent.endpoint_override if name == own[1] else None),
                )
            )

    def _request(
        self,
        method: str,
        path: str,
        expected: Collection[int] = (),
        microversion: str | None = None,
        **options: Any,
    ) -> Json:
        version = f"{self.service_type} {microversion or self.microversion}"
        headers = {"OpenStack-API-Version": version, "Accept": "application/json"}
        try:
            answer = self._endpoint.request(
                path, method, headers=headers, raise_exc=False, **options
            )
            if answer.ok:
                return dict(answer.json()) if answer.content else {}
        except (exceptions.ClientException, ValueError) as problem:
            raise Unavailable(f"{self.title} cannot be used: {problem}") from None
        if answer.status_code in expected:
            raise Rejected(answer.status_code, answer.text)
        cause = f"{answer.status_code} {' '.join(answer.text.split())[:_LONGEST_CAUSE]}"
        raise Unavailable(f"{self.title} answers {method} {path} with {cause}")


def _with_credentials(sections: Sequence[Section]) -> Section:
    for conf, name in sections:
        if conf[name].auth_type or conf[name].auth_section:
            return conf, name
    raise InvalidConfig(
        f"[{sections[0][1]}] has no auth_type: give it credentials, or name nova.conf in "
        "[nova] config_files"
    )

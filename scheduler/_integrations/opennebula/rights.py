"""Where a VM's owner may deploy. oned checks only the caller, which is an administrator."""

from collections.abc import Collection, Iterable, Mapping

from scheduler._integrations.opennebula.objects import Datastore, Host, Object, Vm

_ADMINISTRATORS = 0
_INDIVIDUAL, _GROUP, _ALL, _CLUSTER = (1 << bit for bit in range(32, 36))
_ID = _INDIVIDUAL - 1
_HOST, _DATASTORE = 0x20_0000_0000, 0x1000_0000_0000
_USE, _MANAGE = 1, 2

#: For each kind of selector, the ids that would match.
_Ids = Mapping[int, Collection[int]]


class Rights:
    def __init__(self, vm: Vm, groups: set[int], rules: Iterable[Object], zone: int) -> None:
        self._user, self._groups = vm.number("UID"), groups
        self._is_administrator = _ADMINISTRATORS in {self._user, *groups}
        who: _Ids = {_INDIVIDUAL: [self._user], _GROUP: groups}
        self._granted = [
            (_bits(rule, "RESOURCE"), _bits(rule, "RIGHTS"))
            for rule in rules
            if _names(_bits(rule, "USER"), who)
            and _names(_bits(rule, "ZONE"), {_INDIVIDUAL: [zone]})
        ]

    def allow_host(self, host: Host) -> bool:
        return self._allow(_HOST, _MANAGE, {_INDIVIDUAL: [host.id], _CLUSTER: [host.cluster_id]})

    def allow_datastore(self, store: Datastore) -> bool:
        group = store.number("GID")
        roles = {"OWNER": store.number("UID") == self._user, "GROUP": group in self._groups}
        mine = ["OTHER", *(role for role, is_mine in roles.items() if is_mine)]
        which: _Ids = {_INDIVIDUAL: [store.id], _GROUP: [group], _CLUSTER: store.cluster_ids}
        is_permitted = any(store.number(f"PERMISSIONS/{role}_U") for role in mine)
        return is_permitted or self._allow(_DATASTORE, _USE, which)

    def _allow(self, kind: int, right: int, which: _Ids) -> bool:
        return self._is_administrator or any(
            resource & kind and rights & right and _names(resource, which)
            for resource, rights in self._granted
        )


def _bits(rule: Object, field: str) -> int:
    return int(rule.text(field), 16)


def _names(selector: int, ids: _Ids) -> bool:
    by_id = (selector & kind and selector & _ID in some for kind, some in ids.items())
    return bool(selector & _ALL) or any(by_id)

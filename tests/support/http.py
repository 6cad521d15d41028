"""A client of the HTTP API, and the tokens that its tests hold."""

import httpx
import jsonschema

from tests.support.shapes import host

HOLDERS = {
    "operator-token-0123": {"user": "ops", "roles": ["admin"]},
    "tenant-token-ml-0123": {"user": "u-17", "project": "ml"},
    "tenant-token-web-0123": {"user": "u-18", "project": "web"},
}
OPERATOR, ML, WEB = HOLDERS


def gpu_host(name, **rest):
    cards = [{"name": f"gpu{n}", "inventory": {"PGPU": 1}} for n in range(2)]
    return host(name, children=[{"name": "numa0", "children": cards}], **rest)


class Api(httpx.Client):
    def call(self, name, /, token=None, **arguments):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self.post(f"/v1/{name}", json=arguments, headers=headers)

    def answer(self, name, /, token=None, **arguments):
        response = self.call(name, token, **arguments)
        assert response.status_code == 200, response.text
        return response.json()

    def check_by_the_document(self, name, response):
        if not hasattr(self, "_document"):
            self._document = self.get("/openapi.json").json()
        answers = self._document["paths"][f"/v1/{name}"]["post"]["responses"]
        answer = answers.get(str(response.status_code), answers["default"])
        schema = answer["content"]["application/json"]["schema"]
        whole = schema | {"components": self._document["components"]}
        jsonschema.Draft202012Validator(whole).validate(response.json())


def failure(response):
    return response.status_code, response.json()["error"]["code"]

import contextlib
import threading

import pytest
import yaml

from scheduler import Simulation, _config
from scheduler._api.server import Server
from tests.support.cloud import write_config
from tests.support.http import HOLDERS, Api, gpu_host


@pytest.fixture
def cloud():
    hosts = [gpu_host(f"secret-{n}", topology={"rack": f"r{n // 2}"}) for n in range(4)]
    with Simulation({"hosts": hosts}) as simulation:
        yield simulation


@pytest.fixture
def serve(tmp_path):
    """Starts the real server on a free port, and gives a client of it."""
    with contextlib.ExitStack() as running:

        def serve(client, verify=True, **options):
            options = {"bind": "127.0.0.1:0"} | options
            server = Server(_config.load(write_config(tmp_path / "api.conf", api=options)), client)
            stop = threading.Event()
            thread = threading.Thread(target=server.run, args=[stop])
            thread.start()
            running.callback(thread.join)
            running.callback(stop.set)
            api = Api(base_url=server.url, trust_env=False, verify=verify, timeout=60)
            return running.enter_context(api)

        yield serve


@pytest.fixture
def tokens_file(tmp_path):
    entries = [{"token": token, **holder} for token, holder in HOLDERS.items()]
    (file := tmp_path / "tokens.yaml").write_text(yaml.safe_dump({"tokens": entries}))
    return file


@pytest.fixture
def api(cloud, serve):
    return serve(cloud)


@pytest.fixture
def guarded(cloud, serve, tokens_file):
    return serve(cloud, tokens_file=tokens_file.name)

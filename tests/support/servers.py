"""Throwaway RabbitMQ, PostgreSQL and MariaDB servers on free loopback ports, as root or not."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlencode

import kombu
import psutil
import pytest
import sqlalchemy as sa

from tests.support.waiting import wait_until

QUORUM = {"rabbit_quorum_queue": "true", "rabbit_transient_quorum_queue": "true"}


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def find_program(name, package, *folders):
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return found
    outcome = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return outcome(f"{name} is missing: install the package {package}")


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self):
        # Not under pytest's folder, which other users cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="scheduler-test-"))
        self.how = {"cwd": self.folder}
        self.process = None

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        log = self.folder / "output.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **self.how
            )

        def is_ready():
            assert self.process.poll() is None, log.read_text()
            with contextlib.suppress(Exception):
                self.log_in()
                return True

        wait_until(is_ready, seconds=90)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, **self.how)
        assert done.returncode == 0, done.stdout + done.stderr


class RabbitMQ(Server):
    epmd = None
    plugins = ()

    def __init__(self, prefix=None, is_strict=False):
        """`prefix` holds a conda installation, to use in place of the system's.

        A strict broker denies transient non-exclusive queues, and its `url` asks for quorum queues.
        """
        super().__init__()
        self.prefix, self.is_strict = prefix, is_strict
        self.options = QUORUM if is_strict else {}

    def configuration(self):
        denial = {"deprecated_features.permit.transient_nonexcl_queues": "false"}
        return denial if self.is_strict else {}

    def prepare(self):
        # The wrapper in /usr/sbin would switch to the rabbitmq user, or refuse.
        folder = Path(self.prefix, "lib/rabbitmq/sbin") if self.prefix else "/usr/lib/rabbitmq/bin"
        assert not self.prefix or folder.is_dir(), f"no RabbitMQ is installed in {self.prefix}"
        self.command = [find_program("rabbitmq-server", "rabbitmq-server", folder)]
        erlang = [str(Path(self.prefix, "bin"))] if self.prefix else []
        self.port, distribution, mapper = free_ports(3)
        query = f"?{urlencode(self.options)}" if self.options else ""
        self.url = f"rabbit://guest:guest@127.0.0.1:{self.port}/{query}"
        files = {
            "rabbit.conf": "".join(f"{k} = {v}\n" for k, v in self.configuration().items()),
            "env.conf": "",
            "plugins": f"[{','.join(self.plugins)}].",
        }
        for name, content in files.items():
            (self.folder / name).write_text(content)
        settings = {
            "PATH": os.pathsep.join([*erlang, os.environ["PATH"]]),
            "HOME": self.folder,
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "log",
            "RABBITMQ_PID_FILE": self.folder / "pid",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbit.conf",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "env.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": distribution,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper,
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        self.how["env"] = os.environ | {name: str(value) for name, value in settings.items()}
        # Erlang would otherwise start one as a daemon, which nothing stops.
        self.epmd = subprocess.Popen([find_program("epmd", "rabbitmq-server", *erlang)], **self.how)

    def connect(self, virtual_host="/"):
        return kombu.Connection("127.0.0.1", "guest", "guest", virtual_host, self.port)

    def log_in(self):
        with self.connect() as connection:
            connection.connect()

    def has_saved_its_queues(self):
        """RabbitMQ 4.2 never revives a quorum queue that it is killed before it has listed."""
        return all(
            queue.parent.name.encode() in (queue.parent.parent / "names.dets").read_bytes()
            for queue in self.folder.glob("data/*/quorum/*/*/config")
        )

    def send_signal(self, number):
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.send_signal(signal.SIGKILL)
            self.process.kill()
            self.process.wait()

    def __exit__(self, *_):
        super().__exit__()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()


class DatabaseServer(Server):
    _numbers = itertools.count()

    def execute(self, statement):
        engine = sa.create_engine(
            self.admin_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
        )
        with engine.connect() as connection:
            connection.exec_driver_sql(statement)

    def log_in(self):
        self.execute("SELECT 1")

    def new_database(self):
        name = f"ledger{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"


class PostgreSQL(DatabaseServer):
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave

    def prepare(self):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = Path(find_program("initdb", "postgresql", *folders))
        if os.geteuid() == 0:  # which it refuses to run as
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.how |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        (port,) = free_ports(1)
        self.run(
            initdb, "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
        )
        self.command = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1"]
        self.command += ["-p", str(port), "-k", self.folder]
        self.url = f"postgresql://test@127.0.0.1:{port}"
        self.admin_url = f"postgresql+psycopg://test@127.0.0.1:{port}/postgres"


class MariaDB(DatabaseServer):
    def prepare(self):
        server = find_program("mariadbd", "mariadb-server")
        install = find_program("mariadb-install-db", "mariadb-server")
        (port,) = free_ports(1)
        shared = ["--no-defaults", f"--datadir={self.folder / 'data'}", "--innodb-log-file-size=8M"]
        # A server that starts deletes the temporary tables that it finds, also another's.
        shared += [f"--tmpdir={self.folder}"]
        shared += ["--user=root"] if os.geteuid() == 0 else []
        self.run(install, *shared, "--auth-root-authentication-method=normal", "--skip-test-db")
        self.command = [server, *shared, "--bind-address=127.0.0.1", f"--port={port}"]
        self.command += [f"--socket={self.folder / 'socket'}", f"--pid-file={self.folder / 'pid'}"]
        self.url = f"mariadb://root@127.0.0.1:{port}"
        self.admin_url = f"mariadb+pymysql://root@127.0.0.1:{port}"

"""Local OpenSearch and Valkey or Redis servers."""

from __future__ import annotations

import os
import pwd
import shutil
from typing import Any

import valkey

from local import install
from local.server import Server, find_free_port

_CLUSTER_SLOT_COUNT = 16384


class SearchServer(Server):
    """One OpenSearch node, without TLS or authentication.

    Java's optimizing compiler doubles the startup CPU time, so it is enabled only if `for_benchmarks` is True.
    """

    def __init__(self, *, for_benchmarks: bool = False) -> None:
        super().__init__()
        self._java_options = "-Xms512m -Xmx512m" + ("" if for_benchmarks else " -XX:TieredStopAtLevel=1")

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    def _launch(self) -> None:
        home = self.directory / "opensearch"
        if not home.exists():
            # Copy it, because OpenSearch writes to its home directory, and its user may lack access to the checkout.
            shutil.copytree(install.install_opensearch(), home, ignore=shutil.ignore_patterns("ingest-geoip"))
            (home / "plugins").mkdir()
        settings = {
            "network.host": self.host,
            "http.port": self.port,
            "transport.port": find_free_port(),
            "discovery.type": "single-node",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        self._spawn(
            [home / "bin" / "opensearch", *(f"-E{name}={value}" for name, value in settings.items())],
            {
                "PATH": os.defpath,
                "OPENSEARCH_JAVA_HOME": str(install.find_or_install_java()),
                "OPENSEARCH_JAVA_OPTS": self._java_options,
            },
            **self._prepare_unprivileged_user(),
        )

    def _prepare_unprivileged_user(self) -> dict[str, Any]:
        """OpenSearch refuses to run as root. Under root, chown `directory` to `nobody` and return its Popen options."""
        if os.geteuid():
            return {}
        nobody = pwd.getpwnam("nobody")
        for path in (self.directory, *self.directory.rglob("*")):
            os.lchown(path, nobody.pw_uid, nobody.pw_gid)
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _check_health(self) -> None:
        self._send_get_request(
            "/_cluster/health?wait_for_status=yellow&wait_for_no_initializing_shards=true&timeout=1s"
        )


class CacheServer(Server):
    """One Valkey or Redis node. In cluster mode it owns every slot. With TLS, a client must trust `certificate`."""

    def __init__(self, *, cluster: bool = False, tls: bool = False) -> None:
        super().__init__()
        self.cluster = cluster
        self.tls = tls
        self.certificate = self.directory / "certificate.pem"

    @property
    def url(self) -> str:
        return f"{'valkeys' if self.tls else 'valkey'}://{self.host}:{self.port}"

    def create_admin_client(self) -> Any:
        """Return a client of the default user, which has all permissions."""
        return valkey.Valkey(self.host, self.port, socket_timeout=5, ssl=self.tls, ssl_ca_certs=str(self.certificate))

    def _launch(self) -> None:
        settings = {"bind": self.host, "port": self.port, "appendonly": "yes", "save": ""}
        if self.cluster:
            settings |= {"cluster-enabled": "yes", "cluster-port": find_free_port(), "cluster-announce-ip": self.host}
        if self.tls:
            settings |= self._prepare_tls_settings()
        arguments = (part for name, value in settings.items() for part in (f"--{name}", str(value)))
        self._spawn([install.find_or_install_cache_server(), *arguments], {"PATH": os.defpath})

    def _prepare_tls_settings(self) -> dict[str, Any]:
        pem = self.certificate
        if not pem.exists():
            subject_options = ("-subj", "/CN=cache", "-addext", f"subjectAltName=IP:{self.host}")
            install.run_subprocess(
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                *subject_options,
                "-keyout",
                pem,
                "-out",
                pem,
            )
        file_settings = dict.fromkeys(("tls-cert-file", "tls-key-file", "tls-ca-cert-file"), pem)
        return {"port": 0, "tls-port": self.port, "tls-cluster": "yes", "tls-auth-clients": "no", **file_settings}

    def _check_health(self) -> None:
        try:
            with self.create_admin_client() as client:
                if self.cluster and client.cluster("info")["cluster_slots_assigned"] == "0":
                    client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, _CLUSTER_SLOT_COUNT - 1)
                # Unlike PING, a read fails until the data is loaded and the cluster is up.
                client.exists("ready")
        except valkey.ValkeyError as error:
            raise OSError(error) from error

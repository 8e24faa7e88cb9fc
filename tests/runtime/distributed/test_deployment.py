"""Runs the files of cluster_configs/. Every server that a test connects to is one that it has started itself."""

import http.client
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
from helpers import UTM, find_free_port, get_fit_results, make_multispectral_image, run_cli, write_image

import distseg
from distseg.core.options import ExecutionOptions
from distseg.runtime.distributed.config import read_cluster_file
from distseg.runtime.distributed.deployment import create_job_cluster, start_cluster

ROOT = Path(__file__).parents[3]
CONFIG_DIRECTORY = ROOT / "cluster_configs"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"}
DEFAULT_HTTP_ROUTES = ["/health", "/metrics", "/json/identity.json", "/info/main/logs.html", "/status"]


@pytest.fixture
def expected_results():
    return get_fit_results(distseg.fit(write_image("scene.tif", make_multispectral_image(), **UTM), k=4))


def require_program(name, needs_root=False):
    path = shutil.which(name, path=ENVIRONMENT["PATH"])
    if not path or (needs_root and os.geteuid()):
        pytest.skip(f"needs {name}{', and root' * needs_root}")
    return path


def list_listening_addresses():
    """Return the sockets on which this process and its descendants listen."""
    connections = []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            connections += process.net_connections()
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def wait_until_listening(process, port):
    while process.poll() is None and port not in {address.port for address in list_listening_addresses()}:
        time.sleep(0.1)


def get_http_status(port, route):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", route)
        return connection.getresponse().status


def assert_cluster_is_private(client, listening_addresses):
    """Check that each new socket is on loopback, and either requires the cluster's key or has no HTTP route."""
    scheduler = client.scheduler_info(n_workers=-1)
    workers = scheduler["workers"]
    nanny_addresses = [worker["nanny"] for worker in workers.values()]
    dask_addresses = [scheduler["address"], *workers, *nanny_addresses]
    http_ports = {server["services"]["dashboard"] for server in (scheduler, *workers.values())}
    dask_ports = {int(address.rpartition(":")[2]) for address in dask_addresses}
    assert listening_addresses == {("127.0.0.1", port) for port in dask_ports | http_ports}
    assert {get_http_status(port, route) for port in http_ports for route in DEFAULT_HTTP_ROUTES} == {404}

    for port in dask_ports:
        assert receive_greeting(port, client.security.tls_ca_file, client.security.tls_client_key)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            receive_greeting(port, client.security.tls_ca_file, None)
    address = scheduler["address"].replace("tls:", "tcp:")
    Path("keyless.yaml").write_text(f"type: scheduler\ntimeout: 0.5\naddress: {address}")
    with pytest.raises(distseg.InputError, match="no Dask scheduler answers"):
        distseg.fit(make_multispectral_image(), cluster="keyless.yaml")


def receive_greeting(port, certificate_path, key_path):
    """Return the first byte that a Dask server sends to a client that trusts its certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(certificate_path)
    if key_path:
        context.load_cert_chain(key_path)
    with socket.create_connection(("127.0.0.1", port), 60) as plain, context.wrap_socket(plain) as connection:
        if greeting := connection.recv(1):
            return greeting
        raise ConnectionError("the server closed the connection")


def test_a_local_cluster_runs_a_fit_and_rejects_clients_without_its_key(expected_results):
    earlier_addresses = list_listening_addresses()
    with ExitStack() as stack:
        file = read_cluster_file(CONFIG_DIRECTORY / "local.yaml")
        client = start_cluster(file, ExecutionOptions(), Path(), stack).client
        with client.as_current():
            assert get_fit_results(distseg.fit("scene.tif", k=4)) == expected_results
        assert client.cluster.scheduler.n_tasks
        assert os.listdir() == ["scene.tif"]
        key_path = Path(client.security.tls_client_key)
        assert key_path.stat().st_mode & 0o077 == key_path.parent.stat().st_mode & 0o077 == 0
        assert_cluster_is_private(client, list_listening_addresses() - earlier_addresses)
    assert not key_path.parent.exists()


def test_a_local_cluster_of_threads_serves_only_the_requested_dashboard(expected_results):
    port = find_free_port()
    Path("a.yaml").write_text(f"type: local\nprocesses: false\nn_workers: 1\ndashboard_address: 127.0.0.1:{port}")
    earlier_addresses = list_listening_addresses()
    health_statuses = {}

    def record_health_statuses(status):
        if status.k and not health_statuses:
            for host, new_port in list_listening_addresses() - earlier_addresses:
                health_statuses[host, new_port == port] = get_http_status(new_port, "/health")

    model = distseg.fit("scene.tif", k=4, cluster="a.yaml", progress=record_health_statuses)
    assert get_fit_results(model) == expected_results
    assert health_statuses == {("127.0.0.1", True): 200, ("127.0.0.1", False): 404}


@pytest.mark.slow
def test_loopback_script_runs_a_fit_and_rejects_clients_without_its_key(expected_results):
    port = find_free_port()
    earlier_addresses = list_listening_addresses()
    command = [CONFIG_DIRECTORY / "loopback.sh", "1", "2GB", str(port)]
    with subprocess.Popen(command, env=ENVIRONMENT) as script, ExitStack() as stack:
        stack.callback(script.terminate)
        wait_until_listening(script, port)
        assert get_fit_results(distseg.fit("scene.tif", k=4, cluster="loopback.yaml")) == expected_results
        # The example file for a running scheduler differs only in its address and paths.
        key_path = read_cluster_file("loopback.yaml").settings["security"]["tls_client_key"]
        for name in ("ca.pem", "client.pem", "client.key"):
            Path(name).symlink_to(key_path)
        Path("a.yaml").write_text((CONFIG_DIRECTORY / "scheduler.yaml").read_text().replace("8786", str(port)))
        client = start_cluster(read_cluster_file("a.yaml"), ExecutionOptions(), Path(), stack).client
        assert_cluster_is_private(client, list_listening_addresses() - earlier_addresses)
    assert not os.path.exists("loopback.yaml")
    assert not os.path.exists(key_path)


def test_an_ssh_cluster_runs_a_fit_through_a_real_sshd(expected_results):
    sshd = require_program("sshd", needs_root=True)
    port = find_free_port()
    directory = Path.cwd()
    for key_name in ("host", "user"):
        subprocess.run([require_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key_name], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    Path("known_hosts").write_text(f"[localhost]:{port} {Path('host.pub').read_text()}")
    login = f"connect_options: {{port: {port}, client_keys: [user], known_hosts: known_hosts}}\n"
    Path("ssh.yaml").write_text((CONFIG_DIRECTORY / "ssh.yaml").read_text() + login)
    settings = f"ListenAddress=127.0.0.1:{port} AuthorizedKeysFile={directory}/user.pub StrictModes=no UsePAM=yes"
    options = [f"-o{setting}" for setting in (*settings.split(), "PidFile=none")]
    with subprocess.Popen([sshd, "-D", "-f", "/dev/null", "-h", directory / "host", *options]) as server:
        try:
            wait_until_listening(server, port)
            assert get_fit_results(distseg.fit("scene.tif", k=4, cluster="ssh.yaml")) == expected_results
        finally:
            server.terminate()
    assert not list(directory.glob(".distseg*"))


@pytest.mark.slow
@pytest.mark.parametrize(("script", "program"), [("in_namespaces.sh", "ip"), ("on_slurm.sh", "slurmctld")])
def test_several_nodes_give_the_labels_of_a_single_process(script, program):
    require_program(program, needs_root=True)
    if subprocess.run([require_program("unshare"), "--net", "true"], check=False).returncode:
        pytest.skip("needs network namespaces")
    command = [ROOT / "scripts" / script, write_image("scene.tif", make_multispectral_image(900), **UTM), "-k", "5"]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert " gave the labels " in process.stdout


@pytest.mark.parametrize(
    ("file_name", "directive"), [("pbs.yaml", "#PBS -l walltime=04:00:00"), ("slurm-gpu.yaml", "#SBATCH --gres=gpu:1")]
)
def test_a_job_script_starts_one_worker_without_http_routes(file_name, directive):
    file = read_cluster_file(CONFIG_DIRECTORY / file_name)
    settings = file.settings | {"n_workers": 0, "scheduler_options": {"host": "127.0.0.1"}}
    with create_job_cluster(file.type, settings, None) as cluster:
        script = cluster.job_script()
        assert get_http_status(cluster.scheduler.http_server.port, "/health") == 404
    assert directive in script
    assert "--nthreads 8" in script
    assert "--nworkers" not in script
    assert "--no-dashboard --dashboard-address 127.0.0.1:0" in script
    assert "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'" in script


def test_a_missing_queue_command_is_reported_in_one_line():
    Path("a.yaml").write_text("type: pbs\ncores: 1\nmemory: 1GB\nscheduler_options: {host: 127.0.0.1}")
    write_image("a.tif", make_multispectral_image(), **UTM)
    process = run_cli("fit", "a.tif", "-o", "a.json", "--cluster", "a.yaml", env=os.environ | {"PATH": ""})
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert "qsub" in process.stderr

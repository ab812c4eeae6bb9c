"""A test cluster: a Ray head and two workers, an S3 server and an MLflow server.

    sudo python tests/cluster.py [COMMAND ...]

runs the command, or a shell, on the client node, and then stops every process that it started.
Each node is a network namespace with no external route, and each Ray node has a private /tmp.
"""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

NODE_IPS = {
    "client": "10.77.0.1",  # also hosts the S3 and MLflow servers
    "head": "10.77.0.2",
    "worker1": "10.77.0.3",
    "worker2": "10.77.0.4",
}
WORKER_NODES = ("worker1", "worker2")
CLIENT_IP, HEAD_IP = NODE_IPS["client"], NODE_IPS["head"]
DASHBOARD_URL = f"http://{HEAD_IP}:8265"
SERVER_PORTS = {"s3": 8333, "mlflow": 5000}
SERVER_COMMANDS = {
    "s3": f"weed server -s3 -dir=. -ip={CLIENT_IP} -master.telemetry=false -s3.port.iceberg=0"
    " -master.volumeSizeLimitMB=256 -volume.max=64 -volume.preStopSeconds=0",
    "mlflow": f"mlflow server --host={CLIENT_IP} --workers=1"
    " --backend-store-uri=sqlite:///mlflow.db",
}
RAY_START_COMMAND = "ray start --block --object-store-memory=200000000"
INHERITED_VARIABLES = ("LANG", "LD_LIBRARY_PATH", "PYTHONPYCACHEPREFIX")
CLIENT_VARIABLES = {
    "WSOD_HOME": "s3://wsod/home",
    "MLFLOW_TRACKING_URI": f"http://{CLIENT_IP}:{SERVER_PORTS['mlflow']}",
    "RAY_ADDRESS": DASHBOARD_URL,
}


def run_ip(arguments):
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def build_node_environment():
    return {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": "/tmp",
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "HF_HUB_OFFLINE": "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "eth0",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_ENDPOINT_URL": f"http://{CLIENT_IP}:{SERVER_PORTS['s3']}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }


class Cluster(ExitStack):
    def __enter__(self):
        super().__enter__()
        try:
            self._start_nodes()
        except BaseException:
            self.close()
            raise
        return self

    def _start_nodes(self):
        self.name = f"wsod-{secrets.token_hex(3)}"
        self.servers = {}
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.environment = build_node_environment()
        for node in NODE_IPS:
            self._create_node(node)
        for server in SERVER_COMMANDS:
            self._start_server(server)
        options = f"--head --num-cpus=0 --dashboard-host={HEAD_IP} --node-ip-address={HEAD_IP}"
        self._start_process("head", "ray", f"{RAY_START_COMMAND} {options}")
        self._wait_for_port(HEAD_IP, 6379)
        for node in WORKER_NODES:
            self.start_worker(node)
        self._wait_for_port(HEAD_IP, 8265)
        for port in SERVER_PORTS.values():
            self._wait_for_port(CLIENT_IP, port)
        self.run_python("import fsspec; fsspec.filesystem('s3').makedirs('wsod', exist_ok=True)")

    def _create_node(self, node):
        namespace, client = f"{self.name}-{node}", f"{self.name}-client"
        run_ip(f"netns add {namespace}")
        self.callback(run_ip, f"netns delete {namespace}")
        self.callback(self.kill_processes, node)
        if node == "client":
            run_ip(f"-n {namespace} link add eth0 type bridge")
        else:
            run_ip(f"-n {client} link add name to-{node} type veth peer eth0 netns {namespace}")
            run_ip(f"-n {client} link set to-{node} master eth0 up")
        run_ip(f"-n {namespace} address add {NODE_IPS[node]}/24 dev eth0")
        for interface in ("lo", "eth0"):
            run_ip(f"-n {namespace} link set {interface} up")
        (self.directory / node).mkdir()
        # Without this file, a Ray head queries the cloud metadata addresses.
        (self.directory / node / "ray_bootstrap_config.yaml").write_text("{}")

    def build_command(self, node, arguments):
        """Return the command that runs ``arguments`` on a node. The client shares our /tmp."""
        home = shlex.quote(str(self.directory / node))
        if node == "client":
            setup = f"export HOME={home}"
        else:
            setup = f"mount --rbind {home} /tmp && cd /tmp"
            if Path(sys.prefix).is_relative_to("/tmp"):  # the private /tmp would hide this Python
                prefix = shlex.quote(os.path.relpath(sys.prefix, "/tmp"))
                target = f"{home}/{prefix}"
                setup = f"mkdir -p {target} && mount --bind /tmp/{prefix} {target} && {setup}"
        shell_command = ["sh", "-c", f'{setup} && exec "$@"', "sh", *map(str, arguments)]
        return ["ip", "netns", "exec", f"{self.name}-{node}", *shell_command]

    def _start_process(self, node, log_name, command):
        with (self.directory / f"{node}-{log_name}.log").open("a") as log:
            process = subprocess.Popen(
                self.build_command(node, command.split()),
                env=self.environment,
                cwd=self.directory / node,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _wait_for_port(self, host, port):
        command = self.build_command("client", ["bash", "-c", f"echo > /dev/tcp/{host}/{port}"])
        for _ in range(600):
            if subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0:
                return
            time.sleep(0.5)
        logs = (f"{log.name}: {log.read_text()[-2000:]}" for log in self.directory.glob("*.log"))
        raise TimeoutError("\n".join([f"no server is listening on {host}:{port}", *logs]))

    def _start_server(self, server):
        self.servers[server] = self._start_process("client", server, SERVER_COMMANDS[server])

    def restart_server(self, server, downtime_seconds):
        self.servers[server].terminate()
        self.servers[server].wait()
        time.sleep(downtime_seconds)
        self._start_server(server)
        self._wait_for_port(CLIENT_IP, SERVER_PORTS[server])

    def start_worker(self, node):
        options = f"--address={HEAD_IP}:6379 --num-cpus=1 --node-ip-address={NODE_IPS[node]}"
        self._start_process(node, "ray", f"{RAY_START_COMMAND} {options}")

    def kill_processes(self, node, title_pattern=""):
        """Kill a node's processes whose titles match a regular expression. Return their count."""
        killed_count = 0
        for pid in run_ip(f"netns pids {self.name}-{node}").split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                if re.match(title_pattern, " ".join(process.cmdline())):
                    process.kill()
                    killed_count += 1
        return killed_count

    def run_command(self, *arguments, **variables):
        """Run a command on the client node. A variable with the value None is unset."""
        variables = self.environment | CLIENT_VARIABLES | variables
        return subprocess.run(
            self.build_command("client", arguments),
            env={name: value for name, value in variables.items() if value is not None},
            capture_output=True,
            text=True,
        )

    def run_python(self, script):
        result = self.run_command("python", "-c", script)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()


if __name__ == "__main__":
    if not shutil.which("weed"):
        sys.exit("the test cluster requires SeaweedFS: weed is not on PATH")
    with Cluster() as cluster:
        print(f"The bucket is s3://wsod, and Ray's dashboard is at {DASHBOARD_URL}", flush=True)
        command = cluster.build_command("client", sys.argv[1:] or ["bash"])
        sys.exit(subprocess.call(command, env=cluster.environment | CLIENT_VARIABLES))

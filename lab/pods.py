"""Starts a Deployment's containers under runc as a kubelet would, with a lab's host as each pod's network."""

import base64
import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.deployment import REPOSITORY
from lab.hosts import Host, LabError, Process

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Image:
    root: Path
    # The runtime's configuration for the image's own entry point.
    spec: Manifest

    @staticmethod
    def build(directory: Path, *programs: str) -> "Image":
        """Of those programs, or else Spin's and Spry's own."""
        archive, layout, bundle = (directory / name for name in ("image.tar", "layout", "bundle"))
        layout.mkdir(parents=True)
        for command in (
            ["packaging/build-image", archive, *programs],
            ["tar", "-xf", archive, "-C", layout],
            ["umoci", "unpack", "--image", f"{layout}:latest", bundle],
        ):
            subprocess.run(list(map(str, command)), cwd=REPOSITORY, check=True, timeout=300)
        return Image(bundle / "rootfs", json.loads((bundle / "config.json").read_text()))


class Pod:
    def __init__(
        self, host: Host, manifests: list[Manifest], images: Mapping[str, Image], files: Mapping[str, Path]
    ) -> None:
        """`files` are mounted into every container, as a cluster's name service would be."""
        self.host, self._images, self._files = host, images, files
        self._named = {it["metadata"]["name"]: it for it in manifests if "data" in it}
        self.spec = next(it for it in manifests if it["kind"] == "Deployment")["spec"]["template"]["spec"]
        self.containers: dict[str, Process] = {}
        for volume in self.spec["volumes"]:
            self._fill(volume)
        for container in self.spec.get("initContainers", []) + self.spec["containers"]:
            process = self.containers[container["name"]] = self._start(container)
            if "startupProbe" in container:
                process.wait_until(lambda c=container: self.passes(c, "startupProbe"), "its probe")  # type: ignore[misc]
            elif container not in self.spec["containers"] and process.wait():
                raise LabError(f"an init container failed:\n{process.output()}")

    def passes(self, container: Manifest, probe: str) -> bool:
        get = container[probe]["httpGet"]
        port = next(it["containerPort"] for it in container["ports"] if it["name"] == get["port"])
        url = f"{get.get('scheme', 'http')}://{self.host.address}:{port}{get['path']}"
        return not self.host.run("curl", "-qfsk", "--noproxy", "*", url, check=False).returncode

    def is_ready(self) -> bool:
        containers = self.spec.get("initContainers", []) + self.spec["containers"]
        probes = ("readinessProbe", "livenessProbe")
        return all(self.passes(it, probe) for it in containers for probe in probes if probe in it)

    def signal(self, container: str, name: str) -> None:
        self.host.run("runc", "kill", self._identifier(container), name)

    def _identifier(self, container: str) -> str:
        return f"spin-lab-{self.host.init}-{container}"

    def _fill(self, volume: Manifest) -> None:
        directory = self.host.file(self.host.private / volume["name"])
        directory.mkdir()
        if "emptyDir" in volume:
            directory.chmod(0o777)
            return
        source = volume.get("secret") or volume["configMap"]
        data = self._named[source.get("secretName") or source["name"]]["data"]
        for item in source.get("items") or [{"key": key, "path": key} for key in data]:
            file, text = directory / item["path"], data[item["key"]]
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(base64.b64decode(text) if "secret" in volume else text.encode())
            file.chmod(source.get("defaultMode", 0o644))
            os.chown(file, 0, self.spec["securityContext"]["fsGroup"])

    def _start(self, container: Manifest) -> Process:
        def bind(source: Path, target: str, is_read_only: bool) -> Manifest:
            options = ["bind", "ro" if is_read_only else "rw"]
            return {"type": "bind", "source": str(source), "destination": target, "options": options}

        image, pod, own = (
            self._images[container["image"]],
            self.spec["securityContext"],
            container["securityContext"],
        )
        assert own["capabilities"] == {"drop": ["ALL"]}
        mounts = [it for it in image.spec["mounts"] if not it["destination"].startswith("/sys")]
        mounts += [bind(source, target, True) for target, source in self._files.items()]
        for it in container["volumeMounts"]:
            source = self.host.private / it["name"] / it.get("subPath", "")
            mounts.append(bind(source, it["mountPath"], it.get("readOnly", False)))
        process = image.spec["process"] | {
            "terminal": False,
            "args": container.get("command", image.spec["process"]["args"]) + container.get("args", []),
            "user": {"uid": pod["runAsUser"], "gid": pod["runAsGroup"]},
            "capabilities": {},
            "noNewPrivileges": not own["allowPrivilegeEscalation"],
        }
        spec = image.spec | {
            "root": {"path": str(image.root), "readonly": own["readOnlyRootFilesystem"]},
            "process": process,
            "mounts": mounts,
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]},
        }
        bundle = self.host.private / f"bundle-{container['name']}"
        self.host.file(bundle).mkdir()
        self.host.file(bundle / "config.json").write_text(json.dumps(spec))
        run = ["run", "--bundle", str(bundle), self._identifier(container["name"])]
        return self.host.spawn("runc", *run, name=container["name"])

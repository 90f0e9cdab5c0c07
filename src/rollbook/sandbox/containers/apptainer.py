"""Containers through Apptainer, which clusters have in place of Docker.

Images are kept as folders, which need neither a loop device nor FUSE. Each sandbox writes to an
overlay of its own.
"""

import asyncio
import os
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from rollbook.config.sandbox import SandboxConfig
from rollbook.errors import InputError
from rollbook.sandbox.containers.engines import Containers
from rollbook.sandbox.containers.image_cache import Stored, file_name
from rollbook.sandbox.containers.images import Image
from rollbook.sandbox.containers.shell import BASH_ARGUMENTS, ShellSandbox
from rollbook.sandbox.defaults import HOSTNAME
from rollbook.sandbox.processes import ProcessChannel, call
from rollbook.sandbox.protocol import Sandbox, SandboxError, SandboxSpec
from rollbook.sandbox.slots import LoopSemaphore
from rollbook.sandbox.waiting import uninterrupted
from rollbook.store.atomic import write_text
from rollbook.store.hashing import file_sha256, value_sha256

# Sites set the likes of APPTAINER_BIND for all jobs, which would show a model the user's files.
_OWN_VARIABLES = ("APPTAINER", "SINGULARITY")
_CONFINEMENT = (
    *("--userns", "--containall", "--no-init", "--no-eval", "--no-privs", "--no-umask"),
    *("--no-mount=home,cwd,tmp,hostfs,bind-paths", "--home=/root", "--cwd=/"),
    f"--hostname={HOSTNAME}",
)
# With programs that follow no link, and manage folders that are locked or deep.
_DELETE = 'rm -rf -- "$0" 2>/dev/null || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
# The shell outlives a parent that is killed, so that the overlay goes even then.
_RUN_AND_DELETE = f'"$@"; code=$?; {_DELETE}; exit $code'


class ApptainerSandboxes(Containers):
    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config, "apptainer", "apptainer")
        self._hashing = LoopSemaphore(1)

    async def reach(self) -> None:
        await call([self._program, "version"], self._config.call_timeout)

    async def find(self, name: str) -> Stored | None:
        with suppress(FileNotFoundError, ValueError):
            return Stored(name, int((self._folder(name) / "size").read_text()))
        return None

    async def fetch(self, image: Image) -> None:
        target = self._folder(image.name)
        unfinished = target.with_suffix(".unfinished")
        try:
            await _delete(unfinished)
            unfinished.mkdir(parents=True)
            options = ["--sandbox", "--fix-perms", "--disable-cache"]
            command = ["build", *options, str(unfinished / "root"), f"docker://{image.name}"]
            await call([self._program, *command], self._config.image_timeout)
            (unfinished / "size").write_text(str(await asyncio.to_thread(_size, unfinished)))
            await _delete(target)  # It is there only if it was damaged.
            unfinished.rename(target)
        except OSError as error:
            raise SandboxError(f"cannot write to the image cache: {error}") from error
        finally:
            await uninterrupted(_delete(unfinished))

    async def discard(self, name: str) -> None:
        folder = self._folder(name)
        await _delete(folder.with_suffix(".unfinished"))
        await _delete(folder.rename(folder.with_suffix(".unfinished")))

    async def _identify(self, name: str) -> str:
        """Hash an image's files, since Apptainer keeps no id of it."""
        path = self._folder(name) / "sha256"
        async with self._hashing():
            if not path.exists():
                write_text(path, await asyncio.to_thread(_tree_sha256, path.with_name("root")))
        return path.read_text()

    def _folder(self, name: str) -> Path:
        return self._cache_folder / file_name(name)

    def _vet(self, spec: SandboxSpec) -> None:
        if self._image(spec).build:
            raise InputError(
                "sandbox: a task needs an image built from its Dockerfile, which Apptainer cannot "
                "do. Build it elsewhere and name it in the task, or use podman, docker or modal."
            )
        if not spec.workdir:
            raise InputError(
                "sandbox: a task works in its image's own folder, which Apptainer does not keep. "
                "Set environment.workdir in its task.toml, or use podman, docker or modal."
            )

    @asynccontextmanager
    async def _start(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        try:
            overlay = Path(tempfile.mkdtemp(prefix="rollbook-"))
        except OSError as error:
            raise SandboxError(f"cannot make a folder for the sandbox: {error}") from error
        channel = ProcessChannel(self._config.call_timeout, lambda _: _delete(overlay))
        sandbox = ShellSandbox(
            channel, spec, self._config, self._slots, lambda: asyncio.to_thread(_size, overlay)
        )
        try:
            command = [
                *("/bin/sh", "-c", _RUN_AND_DELETE, str(overlay)),
                *(self._program, "--silent", "exec", *_CONFINEMENT, f"--overlay={overlay}"),
                *([] if spec.network else ["--net", "--network=none"]),
                *(str(self._folder(self._image(spec).name) / "root"), "bash", *BASH_ARGUMENTS),
            ]
            env = {k: v for k, v in os.environ.items() if not k.startswith(_OWN_VARIABLES)}
            channel.start(command, cwd=self._cache_folder, env=env)
            await sandbox.configure(alone=True)
            await sandbox.enter_workdir()
            yield sandbox
        finally:
            await sandbox.close()


def _tree_sha256(root: Path) -> str:
    """Hash an image's tree. Of Apptainer's own files only variables count: the rest are dated."""
    found = {}
    for folder, inner, files in os.walk(root):
        if Path(folder) == root / ".singularity.d":
            inner[:], files = ["env"], []
        for path in (Path(folder, name) for name in (*inner, *files)):
            if path.is_symlink():
                found[str(path.relative_to(root))] = str(path.readlink())
            elif path.is_file():
                found[str(path.relative_to(root))] = file_sha256(path)
    return value_sha256(found)


def _size(folder: Path) -> int:
    total, folders = 0, [str(folder)]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                found = entry.stat(follow_symlinks=False)
                total += max(found.st_blocks * 512, 4096)
                folders += [entry.path] * stat.S_ISDIR(found.st_mode)
    return total


async def _delete(folder: Path) -> None:
    if folder.exists():
        with suppress(SandboxError):
            await call(["/bin/sh", "-c", _DELETE, str(folder)], 600)

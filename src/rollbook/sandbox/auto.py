"""Bubblewrap where it serves, and otherwise a container."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from rollbook.config.sandbox import SandboxConfig
from rollbook.errors import InputError
from rollbook.progress import log
from rollbook.sandbox.containers.apptainer import ApptainerSandboxes
from rollbook.sandbox.containers.engines import Containers, DockerSandboxes
from rollbook.sandbox.local.bubblewrap import BubblewrapSandboxes
from rollbook.sandbox.protocol import Sandbox, SandboxError, SandboxSpec
from rollbook.sandbox.provider import Provider, needs_image
from rollbook.sandbox.slots import LoopSemaphore
from rollbook.store.choices import pin, pinned

_PLAIN = "sandbox=auto"
_ENGINE = "sandbox=auto for images"
_ANOTHER = "Naming a sandbox, as in sandbox=podman, starts other runs."


class AutoSandboxes:
    """A provider that pins its choices, so that a comparison meets one kind of sandbox."""

    def __init__(self, config: SandboxConfig) -> None:
        self._bubblewrap = BubblewrapSandboxes(config)
        self._engines: list[Containers] = [
            DockerSandboxes(config, "podman"),
            DockerSandboxes(config, "docker"),
            ApptainerSandboxes(config),
        ]
        for engine in self._engines:
            engine.share_slots(self._bubblewrap)
        self._plain: Provider | None = None
        self._engine: Provider | None = None
        self._choosing = LoopSemaphore(1)

    async def check(self) -> None:
        await (await self._choose(SandboxSpec())).check()

    async def prepare(self, specs: Iterable[SandboxSpec]) -> None:
        shares: dict[Provider, list[SandboxSpec]] = {}
        for spec in specs:
            shares.setdefault(await self._choose(spec), []).append(spec)
        for provider, share in shares.items():
            await provider.prepare(share)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        async with (await self._choose(spec)).open(spec) as sandbox:
            yield sandbox

    async def _choose(self, spec: SandboxSpec) -> Provider:
        async with self._choosing():
            if needs_image(spec):
                return await self._container("sandbox: a task needs an image.")
            if self._plain is None:
                self._plain = await self._without_image(spec)
            return self._plain

    async def _without_image(self, spec: SandboxSpec) -> Provider:
        why = "sandbox: these results were begun in containers."
        if (first := pinned(_PLAIN)) != "container":
            try:
                await self._bubblewrap.reach()
            except InputError as error:
                why = str(error)
                if spec.python:
                    raise
                if first is None:
                    await self._container(why)  # So that a machine with neither pins nothing.
                if pin(_PLAIN, "container") != "container":
                    raise InputError(
                        f"{why} These results were begun in bubblewrap. {_ANOTHER}"
                    ) from error
                log.warning("%s Meanwhile, commands run in a container of sandbox.image.", why)
            else:
                if pin(_PLAIN, "bubblewrap") == "bubblewrap":
                    return self._bubblewrap
        return await self._container(why)

    async def _container(self, why: str) -> Provider:
        if self._engine:
            return self._engine
        first, failures = pinned(_ENGINE), []
        for engine in (engine for engine in self._engines if first in (None, engine.engine)):
            try:
                await engine.reach()
            except SandboxError as error:
                failures.append(str(error).rstrip("."))
                continue
            if pin(_ENGINE, engine.engine) != engine.engine:  # Another job has just chosen.
                return await self._container(why)
            log.info("containers run in %s", engine.engine)
            self._engine = engine
            return engine
        if first:
            raise InputError(
                f"sandbox: these results were begun in {first}, which does not answer here "
                f"({failures[0]}). Install it. {_ANOTHER}"
            )
        raise InputError(
            f"{why} No container engine answers ({'; '.join(failures)}). "
            "Install one, or set sandbox=modal."
        )

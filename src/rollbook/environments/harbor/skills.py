"""Skills: folders in the sandbox, each with a SKILL.md that the policy may choose to read."""

import re
import shlex
from contextlib import suppress
from xml.etree import ElementTree

import yaml

from rollbook.environments.harbor.sandbox import CHORE_SECONDS
from rollbook.sandbox.protocol import Sandbox, is_text

_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.{0,16384}?)[\r\n]---", re.DOTALL)
_HINT = "Before you use one of these skills, read the file at its location."


async def skill_list(sandbox: Sandbox, folder: str) -> str:
    """Return what follows an instruction: the list in the Agent Skills form, or nothing."""
    pattern = f"{shlex.quote(folder.rstrip('/'))}/*/SKILL.md"
    found = await sandbox.exec(f"printf '%s\\0' {pattern}", timeout=CHORE_SECONDS)
    skills = ElementTree.Element("available_skills")
    for path in sorted(found.output.split("\0")[:-1]):
        with suppress(OSError):
            if fields := _described((await sandbox.get(path)).decode("utf-8-sig", "replace")):
                skill = ElementTree.SubElement(skills, "skill")
                for tag, text in (fields | {"location": path}).items():
                    ElementTree.SubElement(skill, tag).text = text
    if not len(skills):
        return ""
    ElementTree.indent(skills)
    return f"\n\n{_HINT}\n{ElementTree.tostring(skills, encoding='unicode')}"


def _described(text: str) -> dict[str, str] | None:
    """Return its name and description. As in Harbor, a file that lacks either is no skill."""
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError):
            front = yaml.load(match[1], yaml.BaseLoader)  # It makes only text, lists and maps.
            fields = {name: front[name] for name in ("name", "description")}
            if all(isinstance(value, str) and is_text(value) for value in fields.values()):
                return fields
    return None

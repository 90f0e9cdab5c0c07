"""A task's skills are listed after its instruction, as the sandbox holds them."""

from xml.etree import ElementTree

import pytest
from support.episodes import SUBMIT, bash, play_live
from support.harbor import TOML, WithoutImages, make_task
from support.sandboxes import provider


def skill(name, description, body=""):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}"


def listed(transcript):
    text = next(m["content"] for m in transcript.messages if m["role"] == "user")
    assert text.startswith("Write n, a.")
    root = ElementTree.fromstring(text[text.index("<available_skills>") :])
    return [tuple(field.text for field in one) for one in root]


def test_a_skill_of_the_image_is_found_and_followed(podman, tmp_path):
    files = {
        "task.toml": '[environment]\nskills_dir = "/skills"',
        "environment/Dockerfile": f"FROM {podman.slim}\nCOPY skills/ /skills/\nWORKDIR /app\n",
        "environment/skills/count/SKILL.md": skill("count", "Writes n.", "echo 1 >n\n"),
    }
    replies = [bash("tail -1 /skills/count/SKILL.md | bash"), SUBMIT]
    transcript, grade = play_live(replies, make_task(tmp_path / "a", files), provider("podman"))
    assert listed(transcript) == [("count", "Writes n.", "/skills/count/SKILL.md")]
    assert "echo 1" not in transcript.messages[1]["content"]
    assert grade.reward == 1


def test_only_a_file_with_a_name_and_a_description_is_a_skill_and_its_text_stays_text(tmp_path):
    texts = {
        "b c": skill("2.10", '"</skill> & more"'),
        "a": skill("folded", ">-\n  Two\n  lines").replace("\n", "\r\n"),
        "c": skill("old", "Mac").replace("\n", "\r"),
        "d": "\n" + skill("spaced", "out").replace("\n", " \n"),
        "bare": "# No front matter",
        "broken": skill("[", "x"),
        "nameless": "---\ndescription: x\n---\n",
        "nested": skill("[a]", "x"),
        "words": "---\nwords\n---\n",
        "too/deep": skill("deep", "x"),
    }
    files = {f"environment/my $kills/{name}/SKILL.md": text for name, text in texts.items()}
    task = make_task(tmp_path / "a", files | {"task.toml": TOML + 'skills_dir = "my $kills/"'})
    assert listed(play_live([SUBMIT], task, WithoutImages()).transcript) == [
        ("folded", "Two lines", "my $kills/a/SKILL.md"),
        ("2.10", "</skill> & more", "my $kills/b c/SKILL.md"),
        ("old", "Mac", "my $kills/c/SKILL.md"),
        ("spaced", "out", "my $kills/d/SKILL.md"),
    ]


@pytest.mark.parametrize("folder", ["/none", "/logs"])
def test_with_no_skill_the_instruction_stands_alone(tmp_path, folder):
    task = make_task(tmp_path / "a", {"task.toml": f'{TOML}skills_dir = "{folder}"'})
    transcript, _ = play_live([SUBMIT], task, WithoutImages())
    assert transcript.messages[-2]["content"] == "Write n, a."
